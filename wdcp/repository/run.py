"""A client's handle on one run: a repository whose calls are retried, and never hang."""

import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from wdcp.errors import NotARunError, UsageError
from wdcp.format.catalog import Catalog
from wdcp.format.names import SaveId
from wdcp.history import plan
from wdcp.history.changes import Change, Pin, Rollback
from wdcp.repository.interface import ChunkId, Head, Offer, Range, Receipt, Repository
from wdcp.repository.location import Location, StorageOptions, open_repository, run_identity
from wdcp.repository.patience import Attempt, Patience

DEFAULT_TIMEOUT = 300.0
# A mistyped address should not take the whole timeout to show.
_FIRST_CONTACT_SECONDS = 10.0


class Part(Protocol):
    name: str

    def __iter__(self) -> Iterator[bytes]: ...


P = TypeVar("P", bound=Part)


class Run:
    def __init__(self, repository: Repository, name: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.name, self.identity = name, run_identity(name)
        self.patience = Patience(name, timeout)
        self._repository = repository
        self._reached = False

    @classmethod
    def open(
        cls,
        url: Location,
        storage_options: StorageOptions = None,
        timeout: float = DEFAULT_TIMEOUT,
        rank: int = 0,
    ) -> Self:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        return cls(open_repository(url, storage_options, rank), os.fspath(url), timeout)

    def head(self, *, check_all: bool = False) -> Head:
        head = self.patience.call(
            lambda _: self._repository.head(check_all=check_all),
            retry_for=None if self._reached else _FIRST_CONTACT_SECONDS,
        )
        self._reached = True
        return head

    def existing_head(self, *, check_all: bool = False) -> Head:
        head = self.head(check_all=check_all)
        if not head.catalog.number:
            raise NotARunError(
                f"There is no run at {self.name}: nothing has been saved there. Check the name."
            )
        return head

    def upload(self, make_part: Callable[[], P], offer: Offer | None = None) -> tuple[P, Receipt]:
        """Upload a part, making it anew for each attempt, and return the one that was stored."""

        def send(attempt: Attempt) -> tuple[P, Receipt]:
            part = make_part()
            return part, self._repository.upload(part.name, attempt.watch(part), offer)

        return self.patience.call(send)

    def commit(self, change: Change) -> Catalog:
        return self.patience.call(lambda _: self._repository.commit(change))

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        return self.patience.call(lambda _: self._repository.read(part, ranges))

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        return self.patience.call(lambda _: self._repository.read_decoded(part, digest, chunks))

    def lease(self, parts: Sequence[str]) -> str | None:
        return self.patience.call(lambda _: self._repository.lease(parts))

    def release(self, lease: str) -> None:
        # It expires anyway, which is better than sitting out an outage a second time.
        if not self.patience.in_trouble:
            self.patience.call(lambda _: self._repository.release(lease), retry_for=0)

    def sweep(self, *, dry_run: bool = False) -> list[str]:
        self.existing_head()
        return self.patience.call(lambda _: self._repository.sweep(dry_run=dry_run))

    def rollback(self, step: int) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Rollback(SaveId(0, secrets.token_hex(8), 0), step))

    def pin(self, step: int, *, pinned: bool = True) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Pin(step, pinned))

    def close(self) -> None:
        self.patience.cancel()
        self._repository.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
