"""Assembles the gRPC server, runs it, and drains it on a signal."""

import ipaddress
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import grpc
import prometheus_client

from wdcp.errors import UsageError
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs.checkpoints_pb2_grpc import add_CheckpointsServicer_to_server
from wdcp.repository.stores.base import Store
from wdcp_server.auth.tokens import Tokens
from wdcp_server.cache.pool import CachePool
from wdcp_server.feeds import Feeds
from wdcp_server.interceptor import MAX_PUBLIC_CALLS, SERVICE, Interceptor
from wdcp_server.limits.memory import return_free_memory, use_one_heap
from wdcp_server.logs import logger
from wdcp_server.metrics import Metrics
from wdcp_server.service import Service

# These threads send refusals while all the others are busy.
_SPARE_THREADS = 16
_CLEAN_UP_SECONDS = 2
_LAST_REPLY_SECONDS = 0.5
_PING_TIMEOUT_MS = 15 * 60 * 1000
_OPTIONS = {
    # Otherwise a second server would silently share the port.
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": wire.KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
    # Pings free the connection of a client that has vanished.
    "grpc.keepalive_time_ms": 6 * wire.KEEPALIVE_MS,
    # On a slow link a ping queues behind data. The watchdog ends a vanished client's calls sooner.
    "grpc.keepalive_timeout_ms": _PING_TIMEOUT_MS,
    "grpc.http2.ping_timeout_ms": _PING_TIMEOUT_MS,
    # A fixed window bounds what gRPC buffers for a call that is not being read. Probing would let
    # any client grow the window of all its calls, and Python has no way to cap that.
    "grpc.http2.bdp_probe": 0,
}


class Address(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def parse(cls, flag: str, text: str) -> Self:
        host, _, port = text.rpartition(":")
        try:
            if not (port.isdecimal() and int(port) <= 65535):
                raise ValueError
            numeric = "127.0.0.1" if host == "localhost" else host.strip("[]")
            return cls(ipaddress.ip_address(numeric), int(port))
        except ValueError:
            raise UsageError(
                f"{flag} takes HOST:PORT with an IP address, like 127.0.0.1:7411, or 0.0.0.0:7411 "
                f"for every interface, not {text!r}."
            ) from None

    def check_free(self, flag: str) -> None:
        """Raise if the address cannot be bound, with the cause, which gRPC would not report."""
        family = socket.AF_INET6 if self.host.version == 6 else socket.AF_INET
        try:
            socket.create_server((str(self.host), self.port), family=family).close()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            message = f"Cannot listen on {self}: {cause}. Choose another with {flag}."
            raise UsageError(message) from error

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.host.version == 6 else self.host
        return f"{host}:{self.port}"


@dataclass(frozen=True)
class Limits:
    memory: int
    calls: int
    uploads: int
    followers: int
    window_bytes: int
    # For the next four, 0 means no limit.
    upload_bytes: int
    run_bytes: int
    runs: int
    leases: int
    idle_seconds: float
    drain_seconds: float


def serve(
    root: Store,
    address: Address,
    metrics_address: Address | None,
    tls: grpc.ServerCredentials | None,
    tokens: Tokens | None,
    limits: Limits,
    staging: str | None,
) -> None:
    use_one_heap()
    metrics, cache = Metrics(), CachePool(limits.memory)
    metrics.budget.set(limits.memory)
    metrics.memory.set_function(lambda: cache.reserved)
    feeds = Feeds(cache, metrics)
    service = Service(
        root,
        cache,
        feeds,
        metrics.runs,
        limits.upload_bytes,
        limits.run_bytes,
        limits.runs,
        limits.leases,
        staging,
    )
    interceptor = Interceptor(
        tokens,
        metrics,
        calls=limits.calls,
        uploads=limits.uploads,
        followers=limits.followers,
        idle=limits.idle_seconds,
    )
    max_threads = limits.calls + limits.followers + MAX_PUBLIC_CALLS + _SPARE_THREADS
    threads = ThreadPoolExecutor(max_threads)
    server = grpc.server(
        threads,
        interceptors=[interceptor],
        options=[*_OPTIONS.items(), ("grpc.http2.lookahead_bytes", limits.window_bytes)],
        # Calls that wait for a thread to refuse them take memory too.
        maximum_concurrent_rpcs=2 * max_threads,
    )
    add_CheckpointsServicer_to_server(service, server)
    ready = [f"listening on {_bind(server, address, tls)}"]
    if metrics_address:
        ready.append(f"metrics on {_serve_metrics(metrics, metrics_address)}")
        threading.Thread(target=service.note_stored_runs, daemon=True).start()
    report_draining = _add_health_and_reflection(server)

    # The handler takes no lock, because the code that it interrupts might hold that lock.
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    server.start()
    print(*ready, sep="\n", flush=True)
    if staged := service.staged:
        threading.Thread(target=staged.forward_leftovers, daemon=True).start()
    trimmed = time.monotonic()
    while not received:
        time.sleep(0.2)
        feeds.evict()
        if staged:
            service.note_staged_runs()
            staged.let_go_of_idle()
        # A call's buffers are freed within a second of its end, so an idle server skips this.
        if trimmed < interceptor.last_call_ended + 1:
            trimmed = time.monotonic()
            return_free_memory()
    logger.info("Draining, for up to %g s.", limits.drain_seconds)
    report_draining()
    feeds.close()
    deadline = time.monotonic() + limits.drain_seconds
    _stop(server, interceptor, limits.drain_seconds)
    if staged:
        staged.drain(deadline - time.monotonic())
    _shut_down(threads, service)


def _bind(server: grpc.Server, address: Address, tls: grpc.ServerCredentials | None) -> Address:
    try:
        where = str(address)
        port = server.add_secure_port(where, tls) if tls else server.add_insecure_port(where)
    except RuntimeError:
        raise UsageError(f"Cannot listen on {address}. Check that it is free.") from None
    return address._replace(port=port)


def _add_health_and_reflection(server: grpc.Server) -> Callable[[], None]:
    """Add gRPC's standard services, and return a function that reports "not serving"."""
    try:
        from grpc_health.v1 import health, health_pb2, health_pb2_grpc
        from grpc_reflection.v1alpha import reflection
    except ImportError:
        logger.info("Health checks and reflection are off. They need wdcp's `server` extra.")
        return lambda: None
    checks = health.HealthServicer()
    checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    return lambda: checks.enter_graceful_shutdown()


def _serve_metrics(metrics: Metrics, address: Address) -> Address:
    prometheus_client.disable_created_metrics()
    address.check_free("--metrics")
    http, _ = prometheus_client.start_http_server(address.port, str(address.host), metrics.registry)
    # Otherwise a scraper that hangs up puts a traceback among the JSON lines.
    http.handle_error = lambda *_: None  # type: ignore[method-assign]
    return address._replace(port=http.server_port)


def _stop(server: grpc.Server, interceptor: Interceptor, seconds: float) -> None:
    """Refuse new calls, and give those in flight `seconds` to end.

    gRPC would also wait for every connection to close, which that of a frozen follower never does.
    """
    stopped, deadline = server.stop(seconds), time.monotonic() + seconds + _CLEAN_UP_SECONDS
    is_busy = True
    while is_busy and time.monotonic() < deadline:
        is_busy = interceptor.is_busy
        # One more wait after the last call lets its reply go out.
        if stopped.wait(_LAST_REPLY_SECONDS):
            return
    server.stop(0)


def _shut_down(threads: ThreadPoolExecutor, service: Service) -> None:
    """Give cancelled uploads time to delete their files, then exit even if the store hangs."""

    def close() -> None:
        service.close()
        threads.shutdown()

    closing = threading.Thread(target=close, daemon=True)
    closing.start()
    closing.join(_CLEAN_UP_SECONDS)
    if closing.is_alive():
        logger.warning("Leaving calls that the store or a client has not answered.")
        os._exit(0)
