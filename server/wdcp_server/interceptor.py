"""Wraps every call: checks its protocol version, token and limits, then logs and counts it."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from wdcp.errors import StorageError, UnavailableError, UsageError, VersionError, WdcpError
from wdcp.repository import progress
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp_server.auth.tokens import Grant, Tokens
from wdcp_server.heartbeats import with_heartbeats
from wdcp_server.limits.semaphore import FairSemaphore
from wdcp_server.limits.watchdog import Watchdog
from wdcp_server.logs import logger
from wdcp_server.metrics import Metrics

SERVICE = pb.DESCRIPTOR.services_by_name["Checkpoints"].full_name
# Any RPC that is not listed here needs a token with write access.
_READ_ONLY_RPCS = {"Head", "Read", "ReadDecoded", "Follow", "Lease", "Release", "Search"}
_QUEUE_SECONDS = 5
# Health and reflection need no token, so they have a separate limit.
MAX_PUBLIC_CALLS = 16


@dataclass(eq=False)
class _Call:
    service: str
    rpc: str
    context: grpc.ServicerContext
    grant: Grant | None = None
    run: str | None = None
    idle: bool = False
    started: float = field(default_factory=time.monotonic)

    def cancel_as_idle(self) -> None:
        self.idle = True
        self.context.cancel()


class Interceptor(grpc.ServerInterceptor):  # type: ignore[misc]
    def __init__(
        self,
        tokens: Tokens | None,
        metrics: Metrics,
        *,
        calls: int,
        uploads: int,
        followers: int,
        idle: float,
    ) -> None:
        self._tokens, self._metrics, self._watchdog = tokens, metrics, Watchdog(idle)
        self._calls = FairSemaphore(calls, "calls")
        self._public_calls = FairSemaphore(MAX_PUBLIC_CALLS, "health and reflection calls")
        self._uploads = FairSemaphore(uploads, "uploads", wait_seconds=_QUEUE_SECONDS)
        # Followers spend most of their time waiting, so they must not take the trainers' slots.
        self._followers = FairSemaphore(followers, "followers' calls")
        self._threads = ThreadPoolExecutor(calls + followers, "wdcp-handler")
        self.last_call_ended = 0.0
        metrics.active_calls.set_function(lambda: self._calls.taken)
        metrics.active_uploads.set_function(lambda: self._uploads.taken)
        metrics.active_followers.set_function(lambda: self._followers.taken)

    @property
    def is_busy(self) -> bool:
        """Whether any call is under way, other than a follower's."""
        return bool(self._calls.taken or self._public_calls.taken)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        # Serve every RPC as a pair of streams, which is what it is on the wire. For a unary RPC,
        # gRPC would block a thread on the request before any token check, with no timeout.
        handler = continuation(details)
        return handler and grpc.stream_stream_rpc_method_handler(
            partial(self._serve, handler, *details.method.split("/")[1:])
        )

    def _serve(
        self, handler: Any, service: str, rpc: str, incoming: Iterator[bytes], context: Any
    ) -> Iterator[bytes]:
        call, outcome, problem = _Call(service, rpc, context), "cancelled", None
        try:
            with ExitStack() as permits:
                self._admit(call, permits)
                replies = _replies(handler, self._received(call, handler, incoming), context)
                # A client that did not ask for heartbeats would take one for the reply.
                if service == SERVICE and wire.HEARTBEAT_KEY in dict(context.invocation_metadata()):
                    replies = with_heartbeats(replies, self._threads)
                    permits.enter_context(closing(replies))
                for data in replies:
                    self._metrics.sent.labels(rpc).inc(len(data))
                    with self._watchdog.waiting(call.cancel_as_idle):
                        yield data
            outcome = "ok"
        except grpc.RpcError as error:
            # The client disconnected. The traceback is in a reference cycle, and holds the upload.
            error.__traceback__ = None
        except WdcpError as error:
            problem = _wire_class(error)(str(error))  # A copy has no traceback to hold memory.
        except Exception as error:
            logger.exception("A call failed.", extra={"fields": {"rpc": rpc, "run": call.run}})
            problem = StorageError(f"The server failed with {type(error).__name__}. See its log.")
        finally:
            self._record(call, type(problem).__name__ if problem else outcome, problem)
        if problem:
            context.set_trailing_metadata([(wire.ERROR_KEY, type(problem).__name__)])
            # Details travel in a header of at most 8 kB, and may quote what the client sent.
            details = str(problem).encode(errors="replace")[:2000].decode(errors="ignore")
            context.abort(wire.STATUS_CODES[type(problem)], details)

    def _admit(self, call: _Call, permits: ExitStack) -> None:
        metadata, client = dict(call.context.invocation_metadata()), call.context.peer()
        if call.service != SERVICE:
            host = client.rpartition(":")[0]  # Limit by host, since connections are free.
            permits.enter_context(self._public_calls.acquire(host))
            return
        if (version := metadata.get(wire.PROTOCOL_KEY, wire.PROTOCOL)) != wire.PROTOCOL:
            raise VersionError(
                f"The client speaks version {version:.16} of the protocol, and the server version "
                f"{wire.PROTOCOL}. Upgrade wdcp on the side with the lower number."
            )
        if self._tokens:
            call.grant = self._tokens.authenticate(metadata.get(wire.TOKEN_KEY, ""))
            client = call.grant.sha256
        slots = self._followers if call.rpc == "Follow" else self._calls
        permits.enter_context(slots.acquire(client))
        if call.rpc == "Upload":
            permits.enter_context(self._uploads.acquire(client))

    def _received(self, call: _Call, handler: Any, incoming: Iterator[bytes]) -> Iterator[Any]:
        received = self._metrics.received.labels(call.rpc)
        while True:
            with self._watchdog.waiting(call.cancel_as_idle):
                data = next(incoming, None)
            if data is None:
                return
            received.inc(len(data))
            progress.note()
            try:
                request = handler.request_deserializer(data)
            except DecodeError:
                raise UsageError(f"A message is not a request for {call.rpc}.") from None
            if call.service == SERVICE:
                _authorise(call, request)
            yield request

    def _record(self, call: _Call, outcome: str, problem: WdcpError | None) -> None:
        self.last_call_ended = time.monotonic()
        seconds, outcome = self.last_call_ended - call.started, "idle" if call.idle else outcome
        self._metrics.calls.labels(call.rpc, outcome).inc()
        self._metrics.seconds.labels(call.rpc).observe(seconds)
        fields = {
            "rpc": call.rpc,
            "outcome": outcome,
            "run": call.run and call.run[:1024],
            "token_name": call.grant and call.grant.name,
            "peer": call.context.peer(),
            "seconds": round(seconds, 4),
        }
        routine = outcome == "ok" and call.rpc != "Commit"
        level = logging.DEBUG if routine else logging.WARNING if problem else logging.INFO
        logger.log(level, "%.2000s", problem or "A call ended.", extra={"fields": fields})


def _authorise(call: _Call, request: Any) -> None:
    """Check the token's access to the run that a message names. A call may name only one."""
    if isinstance(request, pb.UploadRequest):
        if call.run is not None:
            return
        if not request.HasField("start"):
            raise UsageError("An upload must begin with `start`.")
        request = request.start
    if call.run not in (None, request.run):
        raise UsageError("One call cannot name two runs.")
    call.run = request.run
    if call.grant:
        is_dry_run = isinstance(request, pb.SweepRequest) and request.dry_run
        call.grant.check(request.run, writing=not (call.rpc in _READ_ONLY_RPCS or is_dry_run))


def _replies(handler: Any, requests: Iterator[Any], context: Any) -> Iterator[bytes]:
    """Run a handler of any of gRPC's four kinds, and serialize its replies."""
    method = (
        handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    )
    if (first := next(requests, None)) is None:
        raise UnavailableError("The call was broken off before its request.")
    result = method(chain([first], requests) if handler.request_streaming else first, context)
    yield from map(handler.response_serializer, result if handler.response_streaming else [result])


def _wire_class(error: WdcpError) -> type[WdcpError]:
    return next((one for one in type(error).__mro__ if one in wire.STATUS_CODES), UsageError)
