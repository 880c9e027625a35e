"""The server's life: put together, listen, and drain on a signal."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import prometheus_client

from wdcp.errors import UsageError
from wdcp.repository.grpc import wire
from wdcp.repository.grpc.stubs.checkpoints_pb2_grpc import add_CheckpointsServicer_to_server
from wdcp.repository.stores.base import Store
from wdcp_server.gate import OPEN_CALLS, Gate
from wdcp_server.listening import Address
from wdcp_server.memory import return_free_memory, use_one_heap
from wdcp_server.metrics import Metrics
from wdcp_server.replicas import Replicas
from wdcp_server.service import Service
from wdcp_server.standard import add_standard_services
from wdcp_server.tokens import Tokens

# To refuse calls with, when all the others are at work.
_SPARE_THREADS = 16
_CLEAN_UP_SECONDS = 2
_OPTIONS = {
    # Otherwise a second server would silently share the port.
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": wire.KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
    # Frees the connection of a client that has vanished.
    "grpc.keepalive_time_ms": 6 * wire.KEEPALIVE_MS,
    # A fixed window bounds what gRPC buffers for a call that is not being read.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2 * wire.MESSAGE_BYTES,
}

logger = logging.getLogger("wdcp.server")


@dataclass(frozen=True)
class Limits:
    memory: int
    calls: int
    uploads: int
    # For these two, 0 is no limit.
    upload_bytes: int
    run_bytes: int
    idle_seconds: float
    drain_seconds: float


def serve(
    root: Store,
    address: Address,
    scraped: Address | None,
    tls: grpc.ServerCredentials | None,
    tokens: Tokens | None,
    limits: Limits,
) -> None:
    use_one_heap()
    metrics, replicas = Metrics(), Replicas(limits.memory)
    metrics.budget.set(limits.memory)
    metrics.memory.set_function(lambda: replicas.reserved)
    service = Service(
        root, replicas, metrics.runs, upload_bytes=limits.upload_bytes, run_bytes=limits.run_bytes
    )
    gate = Gate(
        tokens, metrics, calls=limits.calls, uploads=limits.uploads, idle=limits.idle_seconds
    )
    most_threads = limits.calls + OPEN_CALLS + _SPARE_THREADS
    threads = ThreadPoolExecutor(most_threads)
    server = grpc.server(
        threads,
        interceptors=[gate],
        options=list(_OPTIONS.items()),
        # Calls that wait for a thread to refuse them take memory too.
        maximum_concurrent_rpcs=2 * most_threads,
    )
    add_CheckpointsServicer_to_server(service, server)
    ready = [f"listening on {_bind(server, address, tls)}"]
    if scraped:
        ready.append(f"metrics on {_serve_metrics(metrics, scraped)}")
        threading.Thread(target=service.note_stored_runs, daemon=True).start()
    report_draining = add_standard_services(server)

    # A handler that took a lock could find it held by the code that it interrupted.
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    server.start()
    print(*ready, sep="\n", flush=True)
    while not received:
        time.sleep(0.2)
        return_free_memory()
    logger.info("Draining, for up to %g s.", limits.drain_seconds)
    report_draining()
    server.stop(limits.drain_seconds).wait(limits.drain_seconds + _CLEAN_UP_SECONDS)
    _leave(threads)


def _bind(server: grpc.Server, address: Address, tls: grpc.ServerCredentials | None) -> Address:
    try:
        where = str(address)
        port = server.add_secure_port(where, tls) if tls else server.add_insecure_port(where)
    except RuntimeError:
        raise UsageError(
            f"Cannot listen on {address}. Check that it is free, and that any key is RSA or P-256."
        ) from None
    return address._replace(port=port)


def _serve_metrics(metrics: Metrics, address: Address) -> Address:
    prometheus_client.disable_created_metrics()
    try:
        http, _ = prometheus_client.start_http_server(
            address.port, str(address.host), metrics.registry
        )
    except OSError as error:
        raise address.unusable("--metrics", error) from error
    # Otherwise a scraper that hangs up puts a traceback among the JSON lines.
    http.handle_error = lambda *_: None  # type: ignore[method-assign]
    return address._replace(port=http.server_port)


def _leave(threads: ThreadPoolExecutor) -> None:
    """Let cancelled uploads delete their files. Python would wait for ever on a stuck store."""
    closing = threading.Thread(target=threads.shutdown, daemon=True)
    closing.start()
    closing.join(_CLEAN_UP_SECONDS)
    if closing.is_alive():
        logger.warning("Leaving calls that the store has not answered.")
        os._exit(0)
