"""The `wdcp-server` command."""

import ipaddress
import logging
import secrets
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import grpc
import typer

from wdcp.errors import UsageError, WdcpError
from wdcp.repository import wire
from wdcp.repository.location import DEFAULT_PORT
from wdcp.repository.stores import open_store
from wdcp.repository.stores.base import explain
from wdcp.repository.stubs.checkpoints_pb2_grpc import add_CheckpointsServicer_to_server
from wdcp_server.memory import available_memory, parse_size
from wdcp_server.service import Service

_THREADS = 64
_DRAIN_SECONDS = 10
_OPTIONS = {
    # Otherwise a second server would silently share the port.
    "grpc.so_reuseport": 0,
    "grpc.http2.min_ping_interval_without_data_ms": wire.KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
    # Frees the thread and the temporary file of a client that has vanished.
    "grpc.keepalive_time_ms": 6 * wire.KEEPALIVE_MS,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def serve(
    store: Annotated[
        str, typer.Option(metavar="ROOT", help="A folder or fsspec URL. Run NAME is ROOT/NAME.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A loopback address. Port 0 picks a free one.")
    ] = f"127.0.0.1:{DEFAULT_PORT}",
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="For replicas, such as 8GiB. 0 keeps none. By default, a quarter of it all.",
        ),
    ] = None,
) -> None:
    """Serve checkpoints to trainers on this machine."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("wdcp").setLevel(logging.INFO)
    host, port = _loopback_address(listen)
    budget = available_memory() // 4 if memory is None else parse_size(memory)
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=list(_OPTIONS.items()))
    add_CheckpointsServicer_to_server(Service(_writable_root(store), budget), server)
    port = server.add_insecure_port(f"{host}:{port}")

    # A handler that took a lock could find it held by the code that it interrupted.
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    server.start()
    print(f"listening on {host}:{port}", flush=True)
    while not received:
        time.sleep(0.2)
    server.stop(_DRAIN_SECONDS).wait()


def _loopback_address(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"--listen takes HOST:PORT, like 127.0.0.1:7411, not {listen!r}.")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        address = None
    if not address or not address.is_loopback:
        raise UsageError(
            f"{host!r} is not a loopback address. The server has no access control, so it "
            "listens only on one such as 127.0.0.1."
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        # gRPC does not say why it cannot bind.
        socket.create_server((str(address), int(port)), family=family).close()
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {listen}: {error.strerror}. Choose another with --listen."
        ) from error
    return f"[{address}]" if address.version == 6 else str(address), int(port)


def _writable_root(location: str) -> str:
    if not location:
        raise UsageError("--store needs a folder or a URL.")
    store, probe = open_store(location), f".wdcp-probe-{secrets.token_hex(8)}"
    try:
        store.names("")
        store.create(probe, b"probe", durable=False)
        store.delete(probe)
    except OSError as error:
        raise explain(error, store.root) from error
    return store.root


def main() -> None:
    try:
        app(prog_name="wdcp-server")
    except WdcpError as error:
        print(f"wdcp-server: {error}", file=sys.stderr)
        sys.exit(2)
