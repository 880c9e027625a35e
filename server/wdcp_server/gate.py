"""What every call passes through: version, token, limits, and then its log line and metrics."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from wdcp.errors import StorageError, UnavailableError, UsageError, VersionError, WdcpError
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb
from wdcp_server.idling import Watchdog
from wdcp_server.metrics import Metrics
from wdcp_server.slots import Slots
from wdcp_server.tokens import Grant, Tokens

SERVICE = pb.DESCRIPTOR.services_by_name["Checkpoints"].full_name
# A new RPC needs a token that writes, until it is listed here.
_READING = {"Head", "Read", "ReadDecoded", "Lease", "Release", "Search"}
_QUEUE_SECONDS = 5
# Health and reflection need no token, so they have places of their own.
OPEN_CALLS = 16

logger = logging.getLogger("wdcp.server")


@dataclass(eq=False)
class _Call:
    service: str
    rpc: str
    context: grpc.ServicerContext
    grant: Grant | None = None
    run: str | None = None
    idle: bool = False
    started: float = field(default_factory=time.monotonic)

    def give_up(self) -> None:
        self.idle = True
        self.context.cancel()


class Gate(grpc.ServerInterceptor):  # type: ignore[misc]
    def __init__(
        self, tokens: Tokens | None, metrics: Metrics, *, calls: int, uploads: int, idle: float
    ) -> None:
        self._tokens, self._metrics, self._watchdog = tokens, metrics, Watchdog(idle)
        self._calls = Slots(calls, "calls")
        self._open_calls = Slots(OPEN_CALLS, "health and reflection calls")
        self._uploads = Slots(uploads, "uploads", wait_seconds=_QUEUE_SECONDS)
        metrics.active_calls.set_function(lambda: self._calls.taken)
        metrics.active_uploads.set_function(lambda: self._uploads.taken)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        # On the wire every call is two streams. For a unary one, gRPC itself would tie up a
        # thread waiting for the request, from anyone and for ever.
        handler = continuation(details)
        return handler and grpc.stream_stream_rpc_method_handler(
            partial(self._serve, handler, *details.method.split("/")[1:])
        )

    def _serve(
        self, handler: Any, service: str, rpc: str, incoming: Iterator[bytes], context: Any
    ) -> Iterator[bytes]:
        call, outcome, problem = _Call(service, rpc, context), "cancelled", None
        try:
            with ExitStack() as places:
                self._admit(call, places)
                for reply in _replies(handler, self._received(call, handler, incoming), context):
                    data = handler.response_serializer(reply)
                    self._metrics.sent.labels(rpc).inc(len(data))
                    with self._watchdog.waiting(call.give_up):
                        yield data
            outcome = "ok"
        except grpc.RpcError as error:
            # The client has gone. gRPC keeps the error in a cycle, and its frames hold the upload.
            error.__traceback__ = None
        except WdcpError as error:
            problem = _kind(error)(str(error))  # Likewise without its frames.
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

    def _admit(self, call: _Call, places: ExitStack) -> None:
        metadata, client = dict(call.context.invocation_metadata()), call.context.peer()
        if call.service != SERVICE:
            host = client.rpartition(":")[0]  # Anyone can open more connections.
            places.enter_context(self._open_calls.holding(host))
            return
        if (theirs := metadata.get(wire.PROTOCOL_KEY, wire.PROTOCOL)) != wire.PROTOCOL:
            raise VersionError(
                f"The client speaks version {theirs:.16} of the protocol, and the server version "
                f"{wire.PROTOCOL}. Upgrade wdcp on the side with the lower number."
            )
        if self._tokens:
            call.grant = self._tokens.authenticate(metadata.get(wire.TOKEN_KEY, ""))
            client = call.grant.sha256
        places.enter_context(self._calls.holding(client))
        if call.rpc == "Upload":
            places.enter_context(self._uploads.holding(client))

    def _received(self, call: _Call, handler: Any, incoming: Iterator[bytes]) -> Iterator[Any]:
        received = self._metrics.received.labels(call.rpc)
        while True:
            with self._watchdog.waiting(call.give_up):
                data = next(incoming, None)
            if data is None:
                return
            received.inc(len(data))
            try:
                request = handler.request_deserializer(data)
            except DecodeError:
                raise UsageError(f"A message is not a request for {call.rpc}.") from None
            if call.service == SERVICE:
                _authorise(call, request)
            yield request

    def _record(self, call: _Call, outcome: str, problem: WdcpError | None) -> None:
        seconds, outcome = time.monotonic() - call.started, "idle" if call.idle else outcome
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
    """The first message names the run, and no later one may name another."""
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
        only_looks = isinstance(request, pb.SweepRequest) and request.dry_run
        call.grant.check(request.run, writing=not (call.rpc in _READING or only_looks))


def _replies(handler: Any, requests: Iterator[Any], context: Any) -> Iterator[Any]:
    """Run a handler of any of gRPC's four kinds."""
    method = (
        handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    )
    if (first := next(requests, None)) is None:
        raise UnavailableError("The call was broken off before its request.")
    result = method(chain([first], requests) if handler.request_streaming else first, context)
    yield from result if handler.response_streaming else [result]


def _kind(error: WdcpError) -> type[WdcpError]:
    return next((one for one in type(error).__mro__ if one in wire.STATUS_CODES), UsageError)
