"""A connection to one server, which is given up when the server stops answering."""

import threading
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import grpc

from wdcp.repository import progress
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.credentials import Credentials
from wdcp.repository.grpc.stubs.checkpoints_pb2_grpc import CheckpointsStub

_NEVER_MS = 2**31 - 1
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    # On a slow link these acknowledgements queue behind data, and gRPC would hang up on a live
    # server. For the same reason, `Connection` does its own keepalive.
    "grpc.http2.ping_timeout_ms": _NEVER_MS,
    "grpc.http2.settings_timeout": _NEVER_MS,
    # Reconnect quickly to a restarted server, without sharing other channels' backoff.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's own window takes several round trips to grow. A read is kept whole anyway, so a large
    # window costs no memory.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 64 << 20,
}
# After this much silence the server is pinged, and it has twice as long to answer.
_QUIET_SECONDS = wire.KEEPALIVE_MS / 1000
_POLL_SECONDS = 0.25


class Connection:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self._channel = channel = credentials.channel(address, _OPTIONS)
        # Heartbeats turn every reply into a stream, whose last message is the real reply.
        self._stub = CheckpointsStub(
            SimpleNamespace(
                unary_unary=channel.unary_stream,
                unary_stream=channel.unary_stream,
                stream_unary=channel.stream_stream,
            )
        )
        self.is_dead = False
        self._calls: set[Any] = set()
        self._traffic = progress.Progress()
        self._lock, self._watched = threading.Lock(), False

    def call(self, rpc: str, request: Any, metadata: list[tuple[str, str]]) -> Iterator[Any]:
        """Yield a call's replies and heartbeats. Each message, sent or received, is progress."""
        own = progress.current()

        def noting(messages: Iterator[Any]) -> Iterator[Any]:
            for message in messages:
                own.note()
                self._traffic.note()
                yield message

        sent = noting(request) if isinstance(request, Iterator) else request
        replies = getattr(self._stub, rpc)(sent, metadata=[*metadata, (wire.HEARTBEAT_KEY, "1")])
        try:
            self._watch(replies)
            yield from noting(replies)
        finally:
            replies.cancel()
            with self._lock:
                self._calls.discard(replies)

    def close(self) -> None:
        self._channel.close()

    def _watch(self, call: Any) -> None:
        with self._lock:
            if not self._calls:
                self._traffic.note()
            self._calls.add(call)
            if not self._watched:
                self._watched = True
                threading.Thread(target=self._keep_alive, name="wdcp-ping", daemon=True).start()

    def _keep_alive(self) -> None:
        """Cancel the calls if the server falls silent, so that they can fail over."""
        while self._watched_calls_remain():
            time.sleep(_POLL_SECONDS)
            latest = self._traffic.latest
            if time.monotonic() - latest < _QUIET_SECONDS or not self._calls:
                continue
            if self._answers_ping():
                self._traffic.note()
            elif self._traffic.latest == latest:
                with self._lock:
                    self.is_dead, calls = True, list(self._calls)
                for call in calls:
                    call.cancel()

    def _watched_calls_remain(self) -> bool:
        with self._lock:
            self._watched = bool(self._calls)
            return self._watched

    def _answers_ping(self) -> bool:
        """Call a method that does not exist, which any live server refuses at once."""
        try:
            self._channel.unary_unary("/wdcp.v1.Checkpoints/Ping")(b"", timeout=2 * _QUIET_SECONDS)
        except grpc.RpcError as error:
            return bool(error.code() != grpc.StatusCode.DEADLINE_EXCEEDED)
        except ValueError:  # The channel was closed.
            return False
        return True
