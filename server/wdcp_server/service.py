"""The RPC handlers: thin layers over a repository, called after the interceptor's checks."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from weakref import WeakSet

from grpc import ServicerContext as Context

from wdcp.errors import BaseRequiredError, LimitError, UsageError, WdcpError
from wdcp.format.names import SaveId
from wdcp.reader.following.source import Request
from wdcp.repository import interface, progress
from wdcp.repository.client import Run
from wdcp.repository.discovery import summarize
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import Found, Repository
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores.base import Store
from wdcp.repository.url import check_run_name
from wdcp.staging.repository import StagedRepository
from wdcp.staging.shipment import holds
from wdcp_server.auth.tokens import token_id
from wdcp_server.cache.pool import CachePool
from wdcp_server.cache.rebuilds import Rebuilds
from wdcp_server.cache.repository import CachedRepository
from wdcp_server.feeds import Feeds
from wdcp_server.heartbeats import ReportingWorkers
from wdcp_server.limits.counts import LeaseLimit, RunLimit
from wdcp_server.limits.quota import QuotaRepository
from wdcp_server.logs import logger
from wdcp_server.metrics import NewestSteps
from wdcp_server.staging import StagedRun, StagedRuns
from wdcp_server.uploads import checked_data

# This bounds the memory of a read.
_READ_BYTES = 4 << 20
_READ_CHUNKS = 2
# This is far more than the part names of a run with a thousand ranks.
_MAX_LEASE_BYTES = 16 << 20
# Matching patterns blocks other threads, and a feed keeps its request.
_MAX_FOLLOW_BYTES = 64 << 10
# A reader leases just after it has read the head. An older catalog may be of a deleted run.
_LEASE_CATALOG_SECONDS = 10


class Service:
    def __init__(
        self,
        root: Store,
        cache: CachePool,
        feeds: Feeds,
        newest: NewestSteps,
        upload_bytes: int,
        run_bytes: int,
        runs: int,
        leases: int,
        staging: str | None,
    ) -> None:
        self._root, self._cache, self._feeds, self._newest = root, cache, feeds, newest
        self._upload_bytes, self._run_bytes = upload_bytes, run_bytes
        self._workers, self._rebuilds = ReportingWorkers(), Rebuilds()
        self._opened = WeakSet[StoreBackedRepository]()
        self._repository = lru_cache(maxsize=1024)(self._open)
        self._runs, self._leases = RunLimit(root, runs), LeaseLimit(self._repository, leases)
        self.staged = (
            StagedRuns(staging, root.root, partial(self._open_staged, staging)) if staging else None
        )

    def Head(self, request: pb.HeadRequest, context: Context) -> Iterator[pb.HeadReply]:
        head = self._for_call(request.run, context).head(check_all=request.check_all)
        return self._report_head(request.run, head, context)

    def Upload(self, requests: Iterator[pb.UploadRequest], context: Context) -> pb.UploadReply:
        start = next(requests).start
        repository = self._for_call(start.run, context)
        data = checked_data(start.part, requests, self._upload_bytes)
        with self._runs.uploading(_token(context), start.run):
            if start.HasField("offer"):
                return repository.upload_and_cache(start.part, data, start.offer)
            repository.upload(start.part, data)
        return pb.UploadReply()

    def Commit(self, request: pb.CommitRequest, context: Context) -> Iterator[pb.HeadReply]:
        catalog = self._for_call(request.run, context).commit(wire.change_from_request(request))
        self._feeds.note_commit(request.run)
        return self._report_head(request.run, interface.Head(catalog), context)

    def Flush(self, request: pb.FlushRequest, context: Context) -> Iterator[pb.HeadReply]:
        stored, save = self._repository(request.run), SaveId.parse(request.save)
        if not (run := self._staged_for(request.run, context)):
            # The save may have been staged before this server was restarted without a folder.
            if not holds(stored.head().catalog, save):
                raise BaseRequiredError("The server no longer stages saves, and has lost this one.")
            return iter(())
        run.staged.flush(save)
        if request.last:
            run.staged.finish(save.writer)
        self._note(request.run, interface.Head(run.staged.stored))
        return iter([wire.durable_to_reply(run.staged.durable)])

    def Read(self, request: pb.ReadRequest, context: Context) -> Iterator[pb.ReadReply]:
        repository = self._for_call(request.run, context)
        wanted = ((one.offset, one.size) for one in request.ranges)
        for ranges in progress.group_ranges(wanted, lambda: _READ_BYTES):
            for data in progress.slices(repository.read(request.part, ranges)):
                yield pb.ReadReply(data=data)

    def ReadDecoded(
        self, request: pb.ReadDecodedRequest, context: Context
    ) -> Iterator[pb.ReadReply]:
        repository = self._for_call(request.run, context)
        chunks = [(one.bundle, one.number) for one in request.chunks]
        for at in range(0, len(chunks), _READ_CHUNKS):
            some = chunks[at : at + _READ_CHUNKS]
            if not (decoded := repository.read_decoded(request.part, request.digest, some)):
                return
            for data in progress.slices(decoded):
                yield pb.ReadReply(data=data)

    def Follow(self, request: pb.FollowRequest, context: Context) -> Iterator[pb.FollowReply]:
        if request.ByteSize() > _MAX_FOLLOW_BYTES:
            raise LimitError("The server does not push for so long a list of names. Use patterns.")
        wanted = Request(tuple(request.only), request.dtype or None, request.rank)
        feed = self._feeds.join(request.run, self._repository(request.run), wanted, context)
        # The feed has its own timeout for the store, so the client need not give up on a wait.
        with progress.current().working():
            return wire.news_to_replies(feed.news(request.cursor, context))

    def Lease(self, requests: Iterator[pb.LeaseRequest], context: Context) -> pb.LeaseReply:
        first = next(requests)
        repository = self._repository(first.run)
        # Lease only committed parts, so a read-only token cannot fill the store or create a run.
        held, size = set[str](), 0
        for request in chain([first], requests):
            if (size := size + request.ByteSize()) > _MAX_LEASE_BYTES:
                raise LimitError("A lease names more parts than any run holds.")
            committed = repository.catalog_with(request.parts, max_age=_LEASE_CATALOG_SECONDS).parts
            held.update(part for part in request.parts if part in committed)
        lease = self._leases.lease(_token(context), first.run, sorted(held)) if held else None
        return pb.LeaseReply(lease=lease)

    def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseReply:
        self._leases.release(_token(context), request.run, request.lease)
        return pb.ReleaseReply()

    def Sweep(self, request: pb.SweepRequest, _: Context) -> Iterator[pb.SweepReply]:
        trim = wire.trim_from_request(request)
        paths = self._repository(request.run).sweep(dry_run=request.dry_run, trim=trim)
        return wire.paths_to_replies(paths, trim)

    def Search(self, request: pb.SearchRequest, _: Context) -> Iterator[pb.SearchReply]:
        root = self._repository(request.run) if request.run else StoreBackedRepository(self._root)
        for found in root.search():
            runs = [run for run in found.runs if _is_valid_name(run.name or request.run)]
            yield wire.found_to_reply(Found(runs, found.unsearched))

    def note_stored_runs(self) -> None:
        """Add stored runs to the metrics, so that one that stopped before a restart shows too."""
        try:
            for found in StoreBackedRepository(self._root).search():
                for run in found.runs:
                    if run.checkpoints and _is_valid_name(run.name):
                        self._newest.note(run, replace=False)
        except WdcpError as error:
            logger.warning("Metrics leave out the runs that are already stored. %s", error)

    def note_staged_runs(self) -> None:
        """Bring the metrics up to date with forwarding, which goes on between calls."""
        runs = {
            name: run
            for name, run in (self.staged.all() if self.staged else {}).items()
            if run.newest
        }
        self._newest.staged = {name: newest for name, run in runs.items() if (newest := run.newest)}
        for name, run in runs.items():
            self._note(name, interface.Head(run.stored))

    def close(self) -> None:
        self._rebuilds.close()
        for repository in list(self._opened):
            repository.close()

    def _for_call(self, run: str, context: Context) -> CachedRepository:
        staged = self._staged_for(run, context)
        return staged.cached if staged else self._repository(run)

    def _staged_for(self, run: str, context: Context) -> StagedRun | None:
        """Stage only for a client that asks, since any other takes a reply to mean durable."""
        accepts = wire.STAGING_KEY in dict(context.invocation_metadata())
        return self.staged.get(run) if self.staged and accepts else None

    def _open_staged(self, folder: str, run: str) -> StagedRun:
        store = Run(self._repository(run), self._root.within(run).root)
        staged = StagedRepository(folder, store, self._workers)
        cached = CachedRepository(
            staged, store.name, self._cache, self._workers, self._rebuilds, staged.is_remote
        )
        return StagedRun(staged, cached)

    def _open(self, run: str) -> CachedRepository:
        check_run_name(run)
        store = self._root.within(run)
        self._opened.add(stored := StoreBackedRepository(store))
        repository: Repository = stored
        if self._run_bytes:
            repository = QuotaRepository(repository, store, self._run_bytes)
        return CachedRepository(repository, store.root, self._cache, self._workers, self._rebuilds)

    def _report_head(
        self, run: str, head: interface.Head, context: Context
    ) -> Iterator[pb.HeadReply]:
        if staged := self._staged_for(run, context):
            yield wire.durable_to_reply(staged.staged.durable)
        self._note(run, interface.Head(staged.staged.stored) if staged else head)
        yield from wire.head_to_replies(head)

    def _note(self, run: str, stored: interface.Head) -> None:
        if summary := summarize(run, stored):
            self._newest.note(summary)


def _token(context: Context) -> str:
    return token_id(dict(context.invocation_metadata()).get(wire.TOKEN_KEY, ""))


def _is_valid_name(run: str) -> bool:
    try:
        check_run_name(run)
    except UsageError:
        return False
    return True
