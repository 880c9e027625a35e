"""A client's handle on one run: a repository whose calls are retried and time out."""

import logging
import math
import os
import secrets
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Protocol, Self, TypeVar, runtime_checkable

from wdcp.errors import (
    BaseRequiredError,
    NotARunError,
    StorageError,
    UsageError,
    VersionError,
    WdcpError,
)
from wdcp.format.catalog import Catalog
from wdcp.format.names import SaveId
from wdcp.history import plan
from wdcp.history.changes import Change, Pin, Rollback, Trim
from wdcp.repository.interface import (
    GC_COMMAND,
    ChunkId,
    Durable,
    Found,
    Head,
    News,
    Part,
    Range,
    Repository,
)
from wdcp.repository.redaction import safe_url
from wdcp.repository.retry import Attempt, Retrier
from wdcp.repository.stores import local_path
from wdcp.repository.stores.base import explaining_errors
from wdcp.repository.stores.local import LocalStore
from wdcp.repository.url import Location, StorageOptions, open_repository, run_identity, run_url
from wdcp.repository.url_hints import guess_mistake, list_command, nothing_saved

DEFAULT_TIMEOUT = 300.0
# A mistyped address should fail well before the full timeout.
_FIRST_CONTACT_SECONDS = 10.0
# A search this short is enough to tell a root of runs from an unrelated folder.
_QUICK_SEARCH_BATCHES = 4

P = TypeVar("P", bound=Part)
T = TypeVar("T")

logger = logging.getLogger("wdcp")


@runtime_checkable
class _Server(Protocol):
    """What the gRPC repository adds to the interface, because its server caches decoded state."""

    can_compact: bool

    def upload_and_cache(self, part: Part, blocks: Iterable[bytes], *, compact: bool) -> None: ...

    def follow(self, only: Sequence[str], dtype: str | None, rank: int, cursor: str) -> News: ...


@runtime_checkable
class _Cache(Protocol):
    """What a repository adds if it can read a server's cache, remotely or within that server."""

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None: ...


@runtime_checkable
class _Staging(Protocol):
    """What a repository adds if its commits may only be staged, to reach the store later."""

    @property
    def durable(self) -> Durable | None:
        """The newest checkpoint in the store, or None if nothing is being staged."""

    def flush(self, save: SaveId) -> None: ...

    def is_remote(self, part: str) -> bool: ...


class Run:
    def __init__(self, repository: Repository, name: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        # Everything prints the name, and ranks exchange the identity, so neither holds a secret.
        self.name = safe_url(name)
        self.identity = run_identity(self.name)
        self.retrier = Retrier(self.name, timeout)
        self.repository = repository
        self._server = repository if isinstance(repository, _Server) else None
        self._cache = repository if isinstance(repository, _Cache) else None
        self._staging = repository if isinstance(repository, _Staging) else None
        self._reached = False

    @classmethod
    def open(
        cls,
        url: Location,
        storage_options: StorageOptions = None,
        timeout: float = DEFAULT_TIMEOUT,
        rank: int = 0,
        *,
        as_root: bool = False,
        accept_staging: bool = False,
    ) -> Self:
        """Open a run. With `accept_staging`, a server may answer before a save is in its store."""
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        repository = open_repository(
            url, storage_options, rank, as_root=as_root, accept_staging=accept_staging
        )
        return cls(repository, os.fsdecode(url), timeout)

    @property
    def durable(self) -> Durable | None:
        """The newest checkpoint in the store, or None if every commit is durable at once."""
        return self._staging.durable if self._staging else None

    def head(self, *, check_all: bool = False) -> Head:
        try:
            return self._call_or_fail_early(lambda _: self.repository.head(check_all=check_all))
        except NotARunError:
            if hint := self._location_hint():
                raise NotARunError(hint) from None
            raise

    def check_mount(self) -> None:
        """Raise if the run is in a folder that cannot be saved to, such as Mountpoint for S3."""
        if path := local_path(self.name):
            with explaining_errors(store := LocalStore(path)):
                self.retrier.call(lambda _: store.check_mount())

    def existing_head(self, *, check_all: bool = False) -> Head:
        head = self.head(check_all=check_all)
        if not head.catalog.timeline:
            raise NotARunError(nothing_saved(self.name))
        return head

    def search(self, max_batches: int | None = None) -> Found:
        """Find the runs at and under this location. Each batch found restarts the timeout."""

        def gather(attempt: Attempt) -> list[Found]:
            reports = []
            for report in islice(self.repository.search(), max_batches):
                attempt.advance()
                reports.append(report)
            return reports

        reports = self.retrier.call(gather)
        runs = sorted((run for one in reports for run in one.runs), key=lambda run: run.name)
        return Found(runs, sum(one.unsearched for one in reports))

    def upload(self, make_part: Callable[[], P], *, compact: bool = False) -> P:
        """Upload a part, calling `make_part` for each attempt, and return the one stored.

        With `compact`, the part is a delta that the repository must store as a base. If it
        cannot, it raises `BaseRequiredError`, where possible before the part is encoded.
        """
        if compact and not (self._server and self._server.can_compact):
            raise BaseRequiredError("There is no cached state to make a base from.")

        @self._naming_the_run()
        def send(attempt: Attempt) -> P:
            part = make_part()
            if self._server:
                self._server.upload_and_cache(part, attempt.watch(part), compact=compact)
            else:
                self.repository.upload(part.name, attempt.watch(part))
            return part

        try:
            return self.retrier.call(send)
        except VersionError as error:
            if not self._server:
                raise
            # A server that lacks a predictor can still store the part, if it need not decode it.
            logger.warning(
                "The server of %s cannot decode this wdcp's deltas, so it will store them without "
                "checking or compacting them. Upgrade the server. It said: %s",
                *(self.name, error),
            )
            self._server = self._cache = None
        return self.upload(make_part, compact=compact)

    def upload_again(self, part: str, make_blocks: Callable[[], Iterable[bytes]]) -> None:
        """Upload a part that was staged, and so has its name already."""
        with self._naming_the_run():
            self.retrier.call(lambda call: self.repository.upload(part, call.watch(make_blocks())))

    def flush(self, save: SaveId) -> None:
        """Wait until a committed save is durable. Raise `BaseRequiredError` if it was lost."""
        if staging := self._staging:
            # A server may be restarting. A local forwarder has done its own retrying.
            self.retrier.call(lambda _: staging.flush(save), retry_for=None if self._server else 0)

    def is_remote(self, part: str) -> bool:
        """Return whether saves are staged, and reading this part could wait for the store."""
        return bool(self._staging and self._staging.is_remote(part))

    def commit(self, change: Change, *, retry_for: float | None = None) -> Catalog:
        @self._naming_the_run()
        def send(_: Attempt) -> Catalog:
            return self.repository.commit(change)

        return self.retrier.call(send, retry_for=retry_for)

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        return self.retrier.call(lambda _: self.repository.read(part, ranges))

    @property
    def has_cache(self) -> bool:
        """Whether the run is behind a server, which may hold its newest state decoded."""
        return self._cache is not None

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        """Return chunks from a server's cache, or None. Check their digests: a save may race."""
        if not (cache := self._cache):
            return None
        return self.retrier.call(lambda _: cache.read_decoded(part, digest, chunks))

    def follow(self, only: Sequence[str], dtype: str | None, rank: int, cursor: str) -> News | None:
        """Wait a few seconds for what follows `cursor`. Return None if no server can push it."""
        if not (server := self._server):
            return None
        try:
            return self._call_or_fail_early(lambda _: server.follow(only, dtype, rank, cursor))
        except VersionError:
            return None

    def lease(self, parts: Sequence[str]) -> str | None:
        return self.retrier.call(lambda _: self.repository.lease(parts))

    def release(self, lease: str) -> None:
        # During an outage, let the lease expire instead of waiting for the store again.
        if not self.retrier.degraded:
            self.retrier.call(lambda _: self.repository.release(lease), retry_for=0)

    def sweep(self, *, dry_run: bool = False, trim: Trim | None = None) -> list[str]:
        with self._naming_the_run():
            return self.retrier.call(lambda _: self.repository.sweep(dry_run=dry_run, trim=trim))

    def rollback(self, step: int) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Rollback(SaveId(0, secrets.token_hex(8), 0), step))

    def pin(self, step: int, *, pinned: bool = True) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Pin(step, pinned))

    def close(self) -> None:
        self.retrier.cancel()
        self.repository.close()

    def _call_or_fail_early(self, function: Callable[[Attempt], T]) -> T:
        """Make a call that may be the first, which is retried only briefly."""
        retry_for = None if self._reached else _FIRST_CONTACT_SECONDS
        result = self.retrier.call(function, retry_for=retry_for)
        self._reached = True
        return result

    @contextmanager
    def _naming_the_run(self) -> Iterator[None]:
        """Put the user's own URL into the commands that a full run's error advises."""
        try:
            yield
        except StorageError as error:
            error.args = (str(error).replace(GC_COMMAND, f"wdcp gc {shlex.quote(self.name)}"),)
            raise

    def _location_hint(self) -> str | None:
        with suppress(WdcpError):
            if runs := self.search(_QUICK_SEARCH_BATCHES).runs:
                return (
                    f"{self.name} is not a wdcp run, but holds runs. Name one, such as "
                    f"{run_url(self.name, runs[0].name)}; {list_command(self.name)} shows them all."
                )
        return guess_mistake(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
