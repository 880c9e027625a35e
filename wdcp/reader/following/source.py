"""What a follower asks for, what it gets, and the interface of the sources that provide it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from wdcp.format.catalog import Checkpoint
from wdcp.format.names import parse_part
from wdcp.format.tree import Node
from wdcp.history.info import CheckpointInfo
from wdcp.reader import casting
from wdcp.reader.replica import Arrays


@dataclass(frozen=True)
class Request:
    """What to follow. Followers with equal requests get the same updates."""

    # Dotted names and patterns. With none, everything is selected.
    only: tuple[str, ...] = ()
    # What floats are cast to. With None, they stay as they were saved.
    dtype: str | None = None
    # Whose per-rank state is wanted.
    rank: int = 0

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", casting.as_dtype(self.dtype))


class Update(NamedTuple):
    """The selected part of one checkpoint."""

    record: CheckpointInfo
    cursor: str
    # A dict node with the selected entries. What is selected within them keeps its nesting.
    state: Node
    # This is the source's own memory. It must not be changed, and is valid until the next poll.
    arrays: Arrays


class Status(Enum):
    """Why a source has no update."""

    # The run has no checkpoint yet.
    EMPTY = auto()
    # It has none that is newer and can be read.
    CURRENT = auto()
    # The follower has the last checkpoint of a finished run.
    FINISHED = auto()


class Source(Protocol):
    def poll(self, cursor: str) -> Update | Status:
        """Return the newest checkpoint, unless it is the one at `cursor`, which is "" at first.

        This may wait a while for news. It can be called again after an `UnavailableError`.
        """

    def close(self) -> None: ...


def cursor_of(checkpoint: Checkpoint) -> str:
    """Name a checkpoint. A run that is made again repeats its ids, but not its saves."""
    save, _ = parse_part(checkpoint.parts[0]) or (None, None)
    return f"{checkpoint.id}-{save}"
