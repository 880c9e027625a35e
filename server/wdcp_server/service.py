"""The RPCs, each a thin layer over the repository. A call has passed the gate by now."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain

from grpc import ServicerContext as Context

from wdcp.codec.workers import Workers
from wdcp.errors import LimitError, UsageError, WdcpError
from wdcp.repository import interface
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.interface import Found, Offer, Range, Repository
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores.base import Store
from wdcp.repository.url import check_run_name
from wdcp_server.metrics import NewestSteps
from wdcp_server.replicas import Replicas
from wdcp_server.replicating import ReplicatingRepository
from wdcp_server.uploads import checked_data

_READ_BYTES = 4 << 20
_READ_CHUNKS = 2
# Far more than a thousand ranks keep.
_MOST_LEASED_BYTES = 16 << 20
# Names are kept in memory, and each of their segments becomes a folder.
_LONGEST_NAME = 1024

logger = logging.getLogger("wdcp.server")


class Service:
    def __init__(
        self,
        root: Store,
        replicas: Replicas,
        newest: NewestSteps,
        *,
        upload_bytes: int,
        run_bytes: int,
    ) -> None:
        workers = Workers()

        @lru_cache(maxsize=1024)
        def repository(run: str) -> Repository:
            _check_name(run)
            return ReplicatingRepository(root.within(run), run_bytes, replicas, workers)

        self._repository: Callable[[str], Repository] = repository
        self._root, self._newest, self._upload_bytes = (
            StoreBackedRepository(root),
            newest,
            upload_bytes,
        )

    def Head(self, request: pb.HeadRequest, _: Context) -> Iterator[pb.HeadReply]:
        head = self._repository(request.run).head(check_all=request.check_all)
        return self._told(request.run, head)

    def Upload(self, requests: Iterator[pb.UploadRequest], _: Context) -> pb.UploadReply:
        start, offer = next(requests).start, None
        if start.HasField("offer"):
            offer = Offer(start.offer.parent or None, start.offer.state_bytes, start.offer.fold)
        data = checked_data(start.part, requests, self._upload_bytes)
        receipt = self._repository(start.run).upload(start.part, data, offer)
        return pb.UploadReply(replicated=receipt.replicated, folded=receipt.folded)

    def Commit(self, request: pb.CommitRequest, _: Context) -> Iterator[pb.HeadReply]:
        catalog = self._repository(request.run).commit(wire.change_from_request(request))
        return self._told(request.run, interface.Head(catalog))

    def Read(self, request: pb.ReadRequest, _: Context) -> Iterator[pb.ReadReply]:
        repository = self._repository(request.run)
        for ranges in _bounded((one.offset, one.size) for one in request.ranges):
            for data in wire.slices(repository.read(request.part, ranges)):
                yield pb.ReadReply(data=data)

    def ReadDecoded(self, request: pb.ReadDecodedRequest, _: Context) -> Iterator[pb.ReadReply]:
        repository = self._repository(request.run)
        chunks = [(one.bundle, one.number) for one in request.chunks]
        for at in range(0, len(chunks), _READ_CHUNKS):
            some = chunks[at : at + _READ_CHUNKS]
            if not (decoded := repository.read_decoded(request.part, request.digest, some)):
                return
            for data in wire.slices(decoded):
                yield pb.ReadReply(data=data)

    def Lease(self, requests: Iterator[pb.LeaseRequest], _: Context) -> pb.LeaseReply:
        first = next(requests)
        repository = self._repository(first.run)
        # A token that only reads must not be able to fill the store, or to start a run.
        committed, held, size = repository.head().catalog.parts, set[str](), 0
        for request in chain([first], requests):
            if (size := size + request.ByteSize()) > _MOST_LEASED_BYTES:
                raise LimitError("A lease names more parts than any run holds.")
            held.update(part for part in request.parts if part in committed)
        return pb.LeaseReply(lease=repository.lease(sorted(held)) if held else None)

    def Release(self, request: pb.ReleaseRequest, _: Context) -> pb.ReleaseReply:
        self._repository(request.run).release(request.lease)
        return pb.ReleaseReply()

    def Sweep(self, request: pb.SweepRequest, _: Context) -> Iterator[pb.SweepReply]:
        for path in self._repository(request.run).sweep(dry_run=request.dry_run):
            yield pb.SweepReply(path=path)

    def Search(self, request: pb.SearchRequest, _: Context) -> Iterator[pb.SearchReply]:
        for found in (self._repository(request.run) if request.run else self._root).search():
            runs = [run for run in found.runs if _can_be_named(run.name or request.run)]
            yield wire.found_to_reply(Found(runs, found.unsearched))

    def note_stored_runs(self) -> None:
        """A run that stopped saving before this server started must still show in its metrics."""
        try:
            for found in self._root.search():
                for run in found.runs:
                    if run.checkpoints and _can_be_named(run.name):
                        self._newest.note(run.name, run.step, run.time, replace=False)
        except WdcpError as error:
            logger.warning("Metrics leave out the runs that are already stored. %s", error)

    def _told(self, run: str, head: interface.Head) -> Iterator[pb.HeadReply]:
        for newest in head.catalog.timeline[-1:]:
            self._newest.note(run, newest.step, newest.time)
        return wire.head_to_replies(head)


def _check_name(run: str) -> None:
    if len(run) > _LONGEST_NAME:
        raise UsageError(f"A run's name has at most {_LONGEST_NAME} characters. Shorten it.")
    check_run_name(run)


def _can_be_named(run: str) -> bool:
    try:
        _check_name(run)
    except UsageError:
        return False
    return True


def _bounded(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    """Regroup ranges so that no one read needs much memory."""
    group: list[Range] = []
    room = _READ_BYTES
    for offset, size in ranges:
        while size:
            taken = min(size, room)
            group.append((offset, taken))
            offset, size, room = offset + taken, size - taken, room - taken
            if not room:
                yield group
                group, room = [], _READ_BYTES
    if group:
        yield group
