"""The `wdcp-server` command, which checks all of its flags before it starts the server."""

import os
import secrets
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

# Silence gRPC's own log lines, which are not JSON.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import typer

from wdcp import flags
from wdcp.errors import UsageError, WdcpError
from wdcp.repository.stores import open_store
from wdcp.repository.stores.base import Store, explain
from wdcp.repository.url import DEFAULT_PORT
from wdcp.sizes import parse_size
from wdcp_server import server
from wdcp_server.auth.tls import tls_credentials
from wdcp_server.auth.tokens import Tokens
from wdcp_server.limits.memory import available_memory
from wdcp_server.logs import log_as_json
from wdcp_server.server import Address

# Python cannot wait for `inf` seconds, and that error would appear only at shutdown.
_MAX_DRAIN_SECONDS = 24 * 3600
_MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 64 << 10, 1 << 30

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    WARN = "warn"
    ERROR = "error"
    CRITICAL = "critical"


def _count(description: str, least: int = 0) -> Any:
    return _flag("N", description, parser=flags.count(least))


def _flag(metavar: str, description: str, **checks: Any) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=True, **checks)


@app.command(context_settings=flags.CONTEXT_SETTINGS | {"auto_envvar_prefix": "WDCP_SERVER"})
def serve(
    store: Annotated[str, _flag("ROOT", "A folder or fsspec URL. Run NAME is ROOT/NAME.")],
    staging: Annotated[str, _flag("FOLDER", "A fast folder that saves go to first.")] = "",
    listen: Annotated[str, _flag("HOST:PORT", "Port 0 picks one.")] = f"127.0.0.1:{DEFAULT_PORT}",
    metrics: Annotated[str, _flag("HOST:PORT", "Where Prometheus may scrape.")] = "",
    tls_cert: Annotated[str, _flag("FILE", "The server's certificate chain.")] = "",
    tls_key: Annotated[str, _flag("FILE", "Its private key.")] = "",
    client_ca: Annotated[str, _flag("FILE", "Require client certificates from this CA.")] = "",
    tokens: Annotated[str, _flag("FILE", "Require a token that `wdcp-token` added here.")] = "",
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Serve other machines without TLS or tokens.")
    ] = False,
    memory: Annotated[str, _flag("SIZE", "For the cache. Default: a quarter of RAM.")] = "",
    max_calls: Annotated[int, _count("Calls at once, uploads included.", least=2)] = 256,
    max_uploads: Annotated[int, _count("Uploads at once.", least=1)] = 64,
    max_followers: Annotated[int, _count("Followers at once.", least=1)] = 512,
    upload_window: Annotated[str, _flag("SIZE", "Sent for each round trip, at most.")] = "16MiB",
    max_upload_size: Annotated[str, _flag("SIZE", "Of one rank's save. 0 is no limit.")] = "1TB",
    max_run_size: Annotated[str, _flag("SIZE", "Of a run's parts. 0 is no limit.")] = "0",
    max_runs: Annotated[int, _count("That a token creates. 0 is no limit.")] = 100_000,
    max_leases: Annotated[int, _count("That a token holds. 0 is no limit.")] = 10_000,
    idle_timeout: Annotated[
        float, _flag("DURATION", "For a silent client.", parser=flags.duration(0.1))
    ] = 120,
    drain_timeout: Annotated[
        float,
        _flag("DURATION", "For calls, on SIGTERM.", parser=flags.duration(0, _MAX_DRAIN_SECONDS)),
    ] = 10,
    log_level: Annotated[
        Level, typer.Option(case_sensitive=False, help="debug logs every call.")
    ] = Level.INFO,
) -> None:
    """Serve checkpoints to trainers."""
    log_as_json(log_level.value)
    address = Address.parse("--listen", listen)
    tls = (
        tls_credentials(tls_cert, tls_key, client_ca) if tls_cert or tls_key or client_ca else None
    )
    authenticated = bool(tokens or client_ca)
    check_exposure(address, tls=bool(tls), authenticated=authenticated, insecure=insecure)
    limits = server.Limits(
        memory=parse_size("--memory", memory) if memory else available_memory() // 4,
        calls=max_calls,
        uploads=max_uploads,
        followers=max_followers,
        window_bytes=_window_size(upload_window),
        upload_bytes=parse_size("--max-upload-size", max_upload_size),
        run_bytes=parse_size("--max-run-size", max_run_size),
        runs=max_runs,
        leases=max_leases,
        idle_seconds=idle_timeout,
        drain_seconds=drain_timeout,
    )
    grants = Tokens(flags.local_file("--tokens", tokens)) if tokens else None
    metrics_address = Address.parse("--metrics", metrics) if metrics else None
    address.check_free("--listen")
    root = _writable_root(store)
    fast = _staging_folder(staging, root) if staging else None
    server.serve(root, address, metrics_address, tls, grants, limits, fast)


def check_exposure(address: Address, *, tls: bool, authenticated: bool, insecure: bool) -> None:
    if insecure or address.host.is_loopback:
        return
    needs = {"--tls-cert and --tls-key": tls, "--tokens or --client-ca": authenticated}
    if lacking := [one for one in needs if not needs[one]]:
        raise UsageError(
            f"{address.host} is not a loopback address, so others could read and overwrite every "
            f"run. Add {', and '.join(lacking)}, or pass --insecure."
        )


def _window_size(text: str) -> int:
    size = parse_size("--upload-window", text)
    if not _MIN_WINDOW_BYTES <= size <= _MAX_WINDOW_BYTES:
        raise UsageError(f"--upload-window takes a size from 64KiB to 1GiB, not {text!r}.")
    return size


def _staging_folder(text: str, root: Store) -> str:
    folder = flags.local_file("--staging", text).resolve()
    if "://" not in root.root and folder.is_relative_to(Path(root.root).resolve()):
        raise UsageError("--staging must be outside --store, where it would count as a run.")
    return _writable_root(str(folder)).root


def _writable_root(location: str) -> Store:
    if not location:
        raise UsageError("--store needs a folder or a URL.")
    store, probe = open_store(location), f".wdcp-probe-{secrets.token_hex(8)}"
    try:
        store.names("")
        store.create(probe, b"probe", durable=False)
        store.delete(probe)
    except OSError as error:
        raise explain(error, store.root) from error
    return store


def main() -> None:
    try:
        app(prog_name="wdcp-server")
    except WdcpError as error:
        print(f"wdcp-server: {error}", file=sys.stderr)
        sys.exit(2)
