"""A run's staging folder: a run in the ordinary format, and notes that its ranks share."""

import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from wdcp.errors import DamagedError, NotARunError, StorageError, VersionError, WdcpError
from wdcp.format.catalog import Catalog, Position, seal_catalog
from wdcp.format.names import COMMITS, PARTS, commit_name, unfinished_name
from wdcp.format.part import Summary, read_summary
from wdcp.format.records import DIGEST_BYTES, Hasher
from wdcp.history.changes import Change
from wdcp.repository import progress
from wdcp.repository.interface import Durable, Range
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores.local import LocalStore

_BLOCK_BYTES = 4 << 20
_FOLLOWS = "follows-"


class FolderError(WdcpError):
    """The staging folder is full, damaged or gone. This never reaches the user."""


class Status(msgspec.Struct, frozen=True):
    """What the rank that forwards tells the others."""

    # The run's identity, and the writer whose parts are staged.
    run: str
    writer: str
    stored: Position
    durable: Durable
    # The settings that the run's writers have given, which the store may not have yet.
    settings: dict[str, Any] = {}
    # The parts to upload now, and for those made by compaction, the staged part that each replaces.
    wanted: tuple[str, ...] = ()
    compacted: dict[str, str] = {}
    # The sizes of the stored parts whose chunks a compacted part may reuse.
    sources: dict[str, int] = {}
    # This grows while forwarding makes progress.
    progress: int = 0
    # How many attempts have failed. If the last one did, its error's name and message.
    failures: int = 0
    error: tuple[str, str] | None = None


class Folder:
    """The folder under `root` for one run. Its failures are all raised as `FolderError`."""

    def __init__(self, root: str, identity: str) -> None:
        label = re.sub(r"[^A-Za-z0-9_-]+", "-", identity.rpartition("/")[2])[-40:]
        digest = Hasher(identity.encode(errors="surrogatepass")).hexdigest()[:16]
        self.identity, self.path = identity, Path(root, f"{label}-{digest}")
        self._notes, self._store = self.path / ".notes", LocalStore(str(self.path))
        self.run = StoreBackedRepository(self._store)
        # Whether each part that has been checked is intact.
        self._intact: dict[str, bool] = {}
        self._check_lock = threading.Lock()

    @staticmethod
    def identities_in(root: str) -> list[str]:
        """List the runs that are staged under a root."""
        statuses = map(_read_status, Path(root).glob("*/.notes/status"))
        return [status.run for status in statuses if status]

    @contextmanager
    def failing_as_folder(self) -> Iterator[None]:
        """Tell the folder's failures from the store's. A refused change is not a failure."""
        try:
            yield
        except OSError as error:
            raise FolderError(error.strerror or str(error)) from error
        except (StorageError, DamagedError, NotARunError, VersionError) as error:
            cause = error.__cause__
            raise FolderError(getattr(cause, "strerror", None) or str(error)) from error

    def catalog(self) -> Catalog:
        with self.failing_as_folder():
            head = self.run.head()
        if head.damaged:
            raise FolderError(f"{next(iter(head.damaged))} is damaged")
        return head.catalog

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        failures: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from blocks
            except Exception as error:
                failures.append(error)
                raise

        try:
            with self.failing_as_folder():
                self.run.upload(part, watched())
        finally:
            if failures:  # The source of the blocks failed, and not the folder.
                raise failures[0]

    def commit(self, change: Change) -> Catalog:
        with self.failing_as_folder():
            return self.run.commit(change)

    def start_from(self, seed: Catalog) -> None:
        """Replace whatever is here by a run that continues the store's."""
        self.remove()
        with self.failing_as_folder():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700)  # The root may be open to all, as /dev/shm is.
            self._notes.mkdir()
            if seed.number:
                self._store.create(f"{COMMITS}/{commit_name(seed.number)}", seal_catalog(seed))
        self.may_follow(seed.position)

    def remove(self) -> None:
        self.run.close()
        # Without its notes, what is left counts as stale, even if this is interrupted.
        shutil.rmtree(self._notes, ignore_errors=True)
        shutil.rmtree(self.path, ignore_errors=True)
        self.run = StoreBackedRepository(self._store)

    # The staged run is valid only while the store stands at a position that is noted here.
    def may_follow(self, position: Position) -> None:
        with self.failing_as_folder():
            (self._notes / _note_for(position)).touch()

    def followed(self) -> set[str]:
        return {name for name in self.notes() if name.startswith(_FOLLOWS)}

    def follows(self, position: Position, earlier: set[str] | None = None) -> bool:
        return _note_for(position) in self.followed() | (earlier or set())

    def has_followed(self, position: Position) -> None:
        """Record that the store has reached a position, so that an older one is a rollback."""
        for name in self.followed():
            if int(name.split("-")[1]) < position.epoch:
                self.forget(name)

    def notes(self) -> list[str]:
        try:
            return os.listdir(self._notes)
        except OSError:
            return []

    # Losing any of the other notes only makes forwarding slower, so they never fail.
    def note(self, name: str, text: bytes = b"") -> None:
        temporary = Path(unfinished_name(str(self._notes / "note"), secrets.token_hex(8)))
        try:
            temporary.write_bytes(text)
            temporary.replace(self._notes / name)
        except OSError:
            self.forget(temporary.name)

    def read_note(self, name: str) -> bytes | None:
        try:
            return (self._notes / name).read_bytes()
        except OSError:
            return None

    def forget(self, name: str) -> None:
        with suppress(OSError):
            (self._notes / name).unlink()

    def status(self) -> Status | None:
        return _read_status(self._notes / "status")

    def publish(self, status: Status) -> None:
        self.note("status", msgspec.msgpack.encode(status))

    def parts(self) -> set[str]:
        with self.failing_as_folder():
            return set(self._store.names(PARTS))

    def has(self, part: str) -> bool:
        return os.path.exists(self.path / PARTS / part)

    def has_intact(self, part: str) -> bool:
        """Return whether a part is here and undamaged. Each part is checked only once."""
        if not self.has(part):
            return False
        with self._check_lock:
            if part not in self._intact:
                self._intact = {one: ok for one, ok in self._intact.items() if self.has(one)}
                try:
                    for _ in progress.noting(self.checked_blocks(part)):
                        pass
                    self._intact[part] = True
                except FolderError:
                    self._intact[part] = False
            return self._intact[part]

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        with self.failing_as_folder():
            return self.run.read(part, ranges)

    def summary(self, part: str) -> tuple[Summary, bytes]:
        with self.failing_as_folder():
            size = self._store.size(f"{PARTS}/{part}")
            return read_summary(part, size, lambda *where: self.run.read(part, [where]))

    def checked_blocks(self, part: str) -> Iterator[bytes]:
        """Yield a part's bytes. If it is damaged, raise before the last of them."""
        summary, hasher = self.summary(part)[0], Hasher()
        with self.failing_as_folder(), open(self.path / PARTS / part, "rb") as file:
            for at in range(0, summary.body_size, _BLOCK_BYTES):
                hasher.update(block := file.read(min(_BLOCK_BYTES, summary.body_size - at)))
                yield block
            tail = file.read()
        index_digest = Hasher(tail[: summary.index_size - DIGEST_BYTES]).digest()
        recorded = tail[summary.index_size - DIGEST_BYTES : summary.index_size]
        if (hasher.digest(), index_digest, recorded) != (
            summary.body_digest,
            summary.index_digest,
            summary.index_digest,
        ):
            raise FolderError(f"{PARTS}/{part} is damaged")
        yield tail


def _note_for(position: Position) -> str:
    return f"{_FOLLOWS}{position.epoch}-{position.last_writer}"


def _read_status(path: Path) -> Status | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Status)
    except (OSError, msgspec.DecodeError):
        return None
