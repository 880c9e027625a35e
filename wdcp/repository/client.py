"""A client's handle on one run: a repository whose calls are retried, and never hang."""

import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol, Self, TypeVar

from wdcp.errors import BaseRequiredError, NotARunError, UsageError, WdcpError
from wdcp.format.catalog import Catalog
from wdcp.format.names import SaveId
from wdcp.history import plan
from wdcp.history.changes import Change, Pin, Rollback
from wdcp.repository import url_hints
from wdcp.repository.interface import ChunkId, Found, Head, Offer, Range, Repository
from wdcp.repository.retry import Attempt, Retrier
from wdcp.repository.url import (
    Location,
    StorageOptions,
    open_repository,
    run_identity,
    run_url,
)

DEFAULT_TIMEOUT = 300.0
# A mistyped address should not take the whole timeout to show.
_FIRST_CONTACT_SECONDS = 10.0
# Enough of a search to tell a root of runs from a folder of other things.
_GLANCE_REPORTS = 4


class Part(Protocol):
    """A part that is encoded as it is iterated."""

    name: str
    # The part that it is a delta against, or None for a base.
    parent_name: str | None
    state_bytes: int

    def __iter__(self) -> Iterator[bytes]: ...


P = TypeVar("P", bound=Part)


class Run:
    def __init__(self, repository: Repository, name: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.name, self.identity = name, run_identity(name)
        self.retrier = Retrier(name, timeout)
        self._repository = repository
        self._reached = self._replicated = False

    @classmethod
    def open(
        cls,
        url: Location,
        storage_options: StorageOptions = None,
        timeout: float = DEFAULT_TIMEOUT,
        rank: int = 0,
        *,
        as_root: bool = False,
    ) -> Self:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        repository = open_repository(url, storage_options, rank, as_root=as_root)
        return cls(repository, os.fsdecode(url), timeout)

    def head(self, *, check_all: bool = False) -> Head:
        try:
            head = self.retrier.call(
                lambda _: self._repository.head(check_all=check_all),
                retry_for=None if self._reached else _FIRST_CONTACT_SECONDS,
            )
        except NotARunError:
            if advice := self._what_to_type():
                raise NotARunError(advice) from None
            raise
        self._reached = True
        return head

    def existing_head(self, *, check_all: bool = False) -> Head:
        head = self.head(check_all=check_all)
        if not head.catalog.number:
            raise NotARunError(
                url_hints.inside_a_run(self.name) or url_hints.nothing_saved(self.name)
            )
        return head

    def search(self, most_reports: int | None = None) -> Found:
        """The runs here and beneath, by name. It may outlast the timeout while it gets on."""

        def gather(attempt: Attempt) -> list[Found]:
            reports = []
            for report in islice(self._repository.search(), most_reports):
                attempt.advance()
                reports.append(report)
            return reports

        reports = self.retrier.call(gather)
        runs = sorted((run for one in reports for run in one.runs), key=lambda run: run.name)
        return Found(runs, sum(one.unsearched for one in reports))

    def upload(self, make_part: Callable[[], P], *, compact: bool = False) -> P:
        """Upload a part, making it anew for each attempt, and return the one that was stored.

        With `compact`, the part is a delta that the repository must store as a base. If it
        cannot, it raises `BaseRequiredError`, where possible before the part is encoded.
        """
        if compact and not self._replicated:
            raise BaseRequiredError("There is no replica to make a base from.")

        def send(attempt: Attempt) -> P:
            part = make_part()
            offer = Offer(part.parent_name, part.state_bytes, compact)
            receipt = self._repository.upload(part.name, attempt.watch(part), offer)
            self._replicated = receipt.replicated
            return part

        return self.retrier.call(send)

    def commit(self, change: Change) -> Catalog:
        return self.retrier.call(lambda _: self._repository.commit(change))

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        return self.retrier.call(lambda _: self._repository.read(part, ranges))

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        return self.retrier.call(lambda _: self._repository.read_decoded(part, digest, chunks))

    def lease(self, parts: Sequence[str]) -> str | None:
        return self.retrier.call(lambda _: self._repository.lease(parts))

    def release(self, lease: str) -> None:
        # It expires anyway, which is better than sitting out an outage a second time.
        if not self.retrier.degraded:
            self.retrier.call(lambda _: self._repository.release(lease), retry_for=0)

    def sweep(self, *, dry_run: bool = False) -> list[str]:
        self.existing_head()
        return self.retrier.call(lambda _: self._repository.sweep(dry_run=dry_run))

    def rollback(self, step: int) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Rollback(SaveId(0, secrets.token_hex(8), 0), step))

    def pin(self, step: int, *, pinned: bool = True) -> Catalog:
        plan.find(self.existing_head().catalog, step)
        return self.commit(Pin(step, pinned))

    def close(self) -> None:
        self.retrier.cancel()
        self._repository.close()

    def _what_to_type(self) -> str | None:
        with suppress(WdcpError):
            if runs := self.search(_GLANCE_REPORTS).runs:
                return url_hints.holds_runs(self.name, run_url(self.name, runs[0].name))
        return url_hints.inside_a_run(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
