"""The RPCs, each a thin layer over the repository."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from grpc import RpcError
from grpc import ServicerContext as Context

from wdcp.codec.workers import Workers
from wdcp.errors import StorageError, UnavailableError, UsageError, WdcpError
from wdcp.format.records import Hasher
from wdcp.repository import wire
from wdcp.repository.interface import Found, Head, Offer, Range, Repository
from wdcp.repository.location import check_run_name
from wdcp.repository.stored import StoredRepository
from wdcp.repository.stores import open_store
from wdcp.repository.stubs import checkpoints_pb2 as pb
from wdcp_server.replicas import Replicas
from wdcp_server.replicating import ReplicatingRepository

_READ_BYTES = 8 << 20
_READ_CHUNKS = 8

logger = logging.getLogger("wdcp.server")


class Service:
    def __init__(self, root: str, memory: int) -> None:
        replicas, workers = Replicas(memory), Workers()

        @lru_cache(maxsize=1024)
        def repository(run: str) -> Repository:
            check_run_name(run)
            return ReplicatingRepository(open_store(f"{root}/{run}"), replicas, workers)

        self._repository: Callable[[str], Repository] = repository
        self._root = StoredRepository(open_store(root))

    def Head(self, request: pb.HeadRequest, context: Context) -> Iterator[pb.HeadReply]:
        with _reported(context):
            head = self._repository(request.run).head(check_all=request.check_all)
            yield from wire.head_to_replies(head)

    def Upload(self, requests: Iterator[pb.UploadRequest], context: Context) -> pb.UploadReply:
        with _reported(context):
            first = next(requests, None)
            if first is None or not first.HasField("start"):
                raise UsageError("An upload must begin with `start`.")
            start, offer = first.start, None
            if start.HasField("offer"):
                offer = Offer(start.offer.parent or None, start.offer.state_bytes, start.offer.fold)
            receipt = self._repository(start.run).upload(start.part, _checked_data(requests), offer)
        return pb.UploadReply(replicated=receipt.replicated, folded=receipt.folded)

    def Commit(self, request: pb.CommitRequest, context: Context) -> Iterator[pb.HeadReply]:
        with _reported(context):
            catalog = self._repository(request.run).commit(wire.change_from_request(request))
            yield from wire.head_to_replies(Head(catalog))

    def Read(self, request: pb.ReadRequest, context: Context) -> Iterator[pb.ReadReply]:
        with _reported(context):
            repository = self._repository(request.run)
            for ranges in _bounded((one.offset, one.size) for one in request.ranges):
                for data in wire.slices(repository.read(request.part, ranges)):
                    yield pb.ReadReply(data=data)

    def ReadDecoded(
        self, request: pb.ReadDecodedRequest, context: Context
    ) -> Iterator[pb.ReadReply]:
        with _reported(context):
            repository = self._repository(request.run)
            chunks = [(one.bundle, one.number) for one in request.chunks]
            for at in range(0, len(chunks), _READ_CHUNKS):
                some = chunks[at : at + _READ_CHUNKS]
                if not (decoded := repository.read_decoded(request.part, request.digest, some)):
                    return
                for data in wire.slices(decoded):
                    yield pb.ReadReply(data=data)

    def Lease(self, requests: Iterator[pb.LeaseRequest], context: Context) -> pb.LeaseReply:
        with _reported(context):
            run, parts = "", list[str]()
            for request in requests:
                run = request.run
                parts += request.parts
            return pb.LeaseReply(lease=self._repository(run).lease(parts))

    def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseReply:
        with _reported(context):
            self._repository(request.run).release(request.lease)
        return pb.ReleaseReply()

    def Sweep(self, request: pb.SweepRequest, context: Context) -> Iterator[pb.SweepReply]:
        with _reported(context):
            for path in self._repository(request.run).sweep(dry_run=request.dry_run):
                yield pb.SweepReply(path=path)

    def Search(self, request: pb.SearchRequest, context: Context) -> Iterator[pb.SearchReply]:
        with _reported(context):
            for found in (self._repository(request.run) if request.run else self._root).search():
                runs = [run for run in found.runs if _can_be_named(run.name or request.run)]
                yield wire.found_to_reply(Found(runs, found.unsearched))


def _can_be_named(run: str) -> bool:
    try:
        check_run_name(run)
    except UsageError:
        return False
    return True


@contextmanager
def _reported(context: Context) -> Iterator[None]:
    try:
        yield
    except WdcpError as error:
        logger.info("Refused a call from %s: %r", context.peer(), error)
        _abort(context, error)
    except RpcError:
        raise  # The client has gone.
    except Exception as error:
        logger.exception("Failed a call from %s.", context.peer())
        _abort(context, StorageError(f"The server failed: {error!r}. See its log."))


def _abort(context: Context, error: WdcpError) -> None:
    kind = next((one for one in type(error).__mro__ if one in wire.STATUS_CODES), UsageError)
    context.set_trailing_metadata([(wire.ERROR_KEY, kind.__name__)])
    # Details travel in a header, and may quote what the client sent.
    context.abort(wire.STATUS_CODES[kind], str(error)[:2000])


def _checked_data(requests: Iterator[pb.UploadRequest]) -> Iterator[bytes]:
    """Yield an upload's data, and raise unless it ends properly, so that nothing is stored."""
    size, hasher = 0, Hasher()
    for request in requests:
        if request.HasField("end"):
            if (request.end.size, request.end.digest) != (size, hasher.digest()):
                raise UnavailableError("The upload was garbled on its way to the server.")
            return
        if not request.HasField("data"):
            raise UsageError("Only `data` and `end` may follow an upload's `start`.")
        data = request.data
        size += len(data)
        hasher.update(data)
        yield data
    raise UnavailableError("The upload was broken off before its end.")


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
