"""Where an export gets its tensors: from a stored checkpoint, or from arrays in memory."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from wdcp.analysis.inventory import inventory
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.workers import Workers
from wdcp.format.dtypes import Words
from wdcp.format.part import Piece
from wdcp.format.tree import Node
from wdcp.reader.checkpoint import CheckpointReader, Progress, Sink
from wdcp.reader.replica import Arrays


class Source(Protocol):
    """A state whose tensors are looked up by the names that they are stored under."""

    @property
    def state(self) -> Mapping[str, Node]: ...

    @property
    def metadata(self) -> Mapping[str, str]:
        """What a safetensors file says about its origin."""

    @property
    def trained(self) -> Collection[str]:
        """The weights that are known to have been trained."""

    def tensor(self, name: str) -> Piece: ...

    def arrays(self, names: Iterable[str]) -> dict[str, tuple[Piece, Words]]: ...

    def stream(self, names: Iterable[str], sink: Sink) -> None: ...


class Stored:
    """A checkpoint that is decoded as it is exported."""

    def __init__(self, reader: CheckpointReader, workers: Workers, progress: Progress) -> None:
        self._reader, self._workers, self._progress = reader, workers, progress
        self.state, self.tensor = reader.state, reader.tensor
        self.metadata = metadata_of(reader.checkpoint.step, reader.checkpoint.tolerance)

    @property
    def trained(self) -> set[str]:
        return trained_weights(self._reader)

    def arrays(self, names: Iterable[str]) -> dict[str, tuple[Piece, Words]]:
        return self._reader.arrays(dict.fromkeys(names), self._workers, self._progress)

    def stream(self, names: Iterable[str], sink: Sink) -> None:
        self._reader.stream(dict.fromkeys(names), sink, self._workers, self._progress)


@dataclass(frozen=True)
class InMemory:
    """A state that has been decoded already, such as a followed step or an average."""

    state: Mapping[str, Node]
    held: Arrays
    metadata: Mapping[str, str]
    trained: Collection[str]

    def tensor(self, name: str) -> Piece:
        return self.held[name][0]

    def arrays(self, names: Iterable[str]) -> dict[str, tuple[Piece, Words]]:
        return {name: self.held[name] for name in names}

    def stream(self, names: Iterable[str], sink: Sink) -> None:
        for name, (_, words) in self.arrays(names).items():
            for at in range(0, words.size, CHUNK_ELEMENTS):  # A cast then needs little memory.
                sink(name, at, words[at : at + CHUNK_ELEMENTS])


def metadata_of(step: int, tolerance: float) -> dict[str, str]:
    return {"step": str(step)} | ({"tolerance": str(tolerance)} if tolerance else {})


def trained_weights(reader: CheckpointReader) -> set[str]:
    return {tensor.weight for tensor in inventory(reader) if tensor.weight}
