"""A repository that reaches a run through a wdcp server."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

# gRPC's fork handlers hang or crash forked DataLoader workers, which never use it anyway.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from wdcp.errors import AccessError, UnauthenticatedError, UnavailableError, VersionError, WdcpError
from wdcp.format.catalog import Catalog
from wdcp.format.names import SaveId
from wdcp.format.records import Hasher
from wdcp.history.changes import Change, Save, Trim
from wdcp.repository import progress
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.connection import Connection
from wdcp.repository.grpc.credentials import Credentials
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp.repository.grpc.tls import connection_hint, handshake_fault
from wdcp.repository.interface import ChunkId, Durable, Found, Head, News, Part, Range
from wdcp.repository.tasks import Task

# Takes the name of an RPC and its request, and yields the replies.
_Call = Callable[[str, Any], Iterator[Any]]

_ERRORS = {kind.__name__: kind for kind in wire.STATUS_CODES}
# Networks often limit each connection, so large reads that run at once each take their own.
_CONNECTIONS_PER_SERVER = 6
# A smaller read is not worth the handshake of another connection.
_LARGE_READ_BYTES = 1 << 20
_GOODBYE_SECONDS = 2.0


class GrpcRepository:
    """Uses one server, so that its cache stays current, and fails over to the next."""

    def __init__(
        self,
        addresses: Sequence[str],
        run: str,
        first: int = 0,
        *,
        tls: bool = False,
        accept_staging: bool = False,
    ) -> None:
        self._addresses, self._run, self._current = addresses, run, first % len(addresses)
        self._opened: list[Connection] = []
        # How many large reads are in flight on each of a server's connections, by position.
        self._large_reads, self._lock = Counter[int](), threading.Lock()
        # Whether the server cached the last upload, and so can compact the next delta into a base.
        self.can_compact = False
        # If the server stages saves: what was in its store at the last reply.
        self.durable: Durable | None = None
        self._accept_staging = accept_staging
        # The last save that this client has committed, and the last that it has seen flushed.
        self._saved: SaveId | None = None
        self._flushed: SaveId | None = None
        self._connect(Credentials.from_environment(tls=tls))

    def head(self, *, check_all: bool = False) -> Head:
        with self._calling() as call:
            request = pb.HeadRequest(run=self._run, check_all=check_all)
            return self._head_from(call("Head", request))

    def upload(self, part: str, blocks: Iterable[bytes]) -> None:
        self._upload(pb.UploadStart(run=self._run, part=part), blocks)

    def upload_and_cache(self, part: Part, blocks: Iterable[bytes], *, compact: bool) -> None:
        """Upload a part for the server to decode and cache, and with `compact` store as a base."""
        offer = pb.Offer(parent=part.parent_name, state_bytes=part.state_bytes, fold=compact)
        self._upload(pb.UploadStart(run=self._run, part=part.name, offer=offer), blocks)

    def commit(self, change: Change) -> Catalog:
        with self._calling() as call:
            replies = call("Commit", wire.change_to_request(self._run, change))
            catalog = self._head_from(replies).catalog
        self._saved = change.id if isinstance(change, Save) else self._saved
        return catalog

    def is_remote(self, part: str) -> bool:
        return self.durable is not None  # Only the server knows what its folder holds.

    def flush(self, save: SaveId, *, last: bool = False) -> None:
        with self._calling() as call:
            replies = list(call("Flush", pb.FlushRequest(run=self._run, save=str(save), last=last)))
        self.durable, self._flushed = wire.durable_from_replies(replies), save

    def read(self, part: str, ranges: Sequence[Range]) -> bytes:
        wanted = [pb.Range(offset=offset, size=size) for offset, size in ranges]
        is_large = sum(size for _, size in ranges) >= _LARGE_READ_BYTES
        with self._reading() if is_large else self._calling() as call:
            replies = call("Read", pb.ReadRequest(run=self._run, part=part, ranges=wanted))
            return b"".join([reply.data for reply in replies])

    def read_decoded(self, part: str, digest: bytes, chunks: Sequence[ChunkId]) -> bytes | None:
        wanted = [pb.ChunkId(bundle=bundle, number=number) for bundle, number in chunks]
        request = pb.ReadDecodedRequest(run=self._run, part=part, digest=digest, chunks=wanted)
        with self._reading() as call:
            return b"".join([reply.data for reply in call("ReadDecoded", request)]) or None

    def follow(self, only: Sequence[str], dtype: str | None, rank: int, cursor: str) -> News:
        request = pb.FollowRequest(run=self._run, only=only, dtype=dtype, rank=rank, cursor=cursor)
        with self._calling() as call:
            return wire.news_from_replies(call("Follow", request))

    def lease(self, parts: Sequence[str]) -> str | None:
        requests = (
            pb.LeaseRequest(run=self._run, parts=parts[at : at + wire.NAMES_PER_MESSAGE])
            for at in range(0, max(len(parts), 1), wire.NAMES_PER_MESSAGE)
        )
        with self._calling() as call:
            *_, reply = call("Lease", requests)
            return reply.lease or None

    def release(self, lease: str) -> None:
        with self._calling() as call:
            list(call("Release", pb.ReleaseRequest(run=self._run, lease=lease)))

    def sweep(self, *, dry_run: bool, trim: Trim | None = None) -> list[str]:
        with self._calling() as call:
            replies = call("Sweep", wire.sweep_to_request(self._run, dry_run, trim))
            return wire.paths_from_replies(replies, trim)

    def search(self) -> Iterator[Found]:
        with self._calling() as call:
            yield from map(wire.found_from_reply, call("Search", pb.SearchRequest(run=self._run)))

    def close(self) -> None:
        if (saved := self._saved) and saved == self._flushed:
            # This only lets the server tidy up sooner, so it is not worth a long wait.
            Task(lambda: self.flush(saved, last=True), "wdcp-close").ends_within(_GOODBYE_SECONDS)
        for connection in self._opened:
            connection.close()

    def _head_from(self, stream: Iterable[pb.HeadReply]) -> Head:
        replies = list(stream)
        self.durable = wire.durable_from_replies(replies)
        return wire.head_from_replies(replies)

    def _upload(self, start: pb.UploadStart, blocks: Iterable[bytes]) -> None:
        failures: list[Exception] = []

        def requests() -> Iterator[pb.UploadRequest]:
            # gRPC would swallow an exception. Without an `end`, the server stores nothing.
            try:
                yield from _upload_requests(start, blocks)
            except Exception as error:
                failures.append(error)

        try:
            with self._calling() as call:
                *_, reply = call("Upload", requests())
                self.can_compact = reply.replicated
        finally:
            if failures:
                raise failures[0]

    def _connect(self, credentials: Credentials) -> None:
        # Connections are made on first use. Earlier ones stay open for their calls in flight.
        self._connections = [
            [Connection(address, credentials) for _ in range(_CONNECTIONS_PER_SERVER)]
            for address in self._addresses
        ]
        self._opened += chain.from_iterable(self._connections)
        self._credentials = credentials

    @contextmanager
    def _reading(self) -> Iterator[_Call]:
        """Make a large read on the connection that has the fewest of them."""
        with self._lock:
            position = min(range(_CONNECTIONS_PER_SERVER), key=self._large_reads.__getitem__)
            self._large_reads[position] += 1
        try:
            with self._calling(position) as call:
                yield call
        finally:
            with self._lock:
                self._large_reads[position] -= 1

    @contextmanager
    def _calling(self, position: int = 0) -> Iterator[_Call]:
        server, credentials = self._current, self._credentials
        connection = self._connections[server][position]
        metadata = [(wire.PROTOCOL_KEY, wire.PROTOCOL)]
        if self._accept_staging:
            metadata.append((wire.STAGING_KEY, "1"))
        if token := credentials.token_for(self._addresses[server]):
            metadata.append((wire.TOKEN_KEY, f"Bearer {token}"))
        try:
            yield lambda rpc, sent: connection.call(rpc, sent, metadata)
        except grpc.RpcError as error:
            address = self._addresses[server]
            explained = self._explain(error, address, credentials)
            if connection.is_dead:
                explained = UnavailableError(f"The wdcp server at {address} is not answering.")
                if connection in self._connections[server]:
                    self._connect(self._credentials)
            if isinstance(explained, UnavailableError) and self._current == server:
                self._current = (server + 1) % len(self._addresses)
            raise explained from None

    def _explain(self, error: grpc.RpcError, address: str, used: Credentials) -> WdcpError:
        code, details = error.code(), error.details() or ""
        if kind := _ERRORS.get(dict(error.trailing_metadata() or ()).get(wire.ERROR_KEY, "")):
            if kind is UnauthenticatedError:
                details += f" {used.token_hint(address)}"
            return kind(details)
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return VersionError(f"{address} is not a wdcp server, or is too old for this client.")
        # A long job can outlive the certificates that it started with.
        if (renewed := used.renewed()) != self._credentials:
            self._connect(renewed)
        if renewed == used and (problem := handshake_fault(details, used.chain)):
            return AccessError(f"Cannot use the wdcp server at {address}: {problem}.")
        # The server names all of its own errors, so this is a broken connection, whatever its code.
        hint = connection_hint(details, tls=bool(used.tls))
        return UnavailableError(f"Cannot reach the wdcp server at {address} ({details}). {hint}")


def _upload_requests(start: pb.UploadStart, blocks: Iterable[bytes]) -> Iterator[pb.UploadRequest]:
    yield pb.UploadRequest(start=start)
    size, hasher = 0, Hasher()
    for block in blocks:
        size += len(block)
        hasher.update(block)
        for data in progress.slices(block):
            yield pb.UploadRequest(data=data)
    yield pb.UploadRequest(end=pb.UploadEnd(size=size, digest=hasher.digest()))
