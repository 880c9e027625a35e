"""Parses a run's location, and opens the matching repository."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from wdcp.errors import UsageError
from wdcp.format.names import FOLDERS, MARKER, finished_name
from wdcp.repository import url_hints
from wdcp.repository.interface import Repository
from wdcp.repository.redaction import safe_url
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import local_path, open_store

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

DEFAULT_PORT = 7411
_SERVER_SCHEMES = ("wdcp://", "wdcps://")
# A server keeps names in memory, and makes a folder for each of their segments.
_MAX_NAME_LENGTH = 1024
_EXAMPLE = f"wdcp://localhost:{DEFAULT_PORT}/my-run"


def open_repository(
    location: Location,
    storage_options: StorageOptions = None,
    rank: int = 0,
    *,
    as_root: bool = False,
    accept_staging: bool = False,
) -> Repository:
    """Open a location. With `as_root` it is only searched, so a server's URL may omit the run."""
    if not isinstance(location, str | os.PathLike) or not (url := os.fsdecode(location)):
        given = safe_url(repr(location))
        raise UsageError(f"A run is a folder or a URL such as {_EXAMPLE}, not {given}.")
    url = _lower_scheme(url)
    if mistake := url_hints.certain_mistake(url):
        raise UsageError(mistake)
    if is_whole_server(url) and not as_root:
        raise UsageError(
            f"A run's URL is a host and a run's name, like {run_url(url, 'my-run')}. "
            f"{url_hints.list_command(url)} shows that server's runs."
        )
    if url.startswith(_SERVER_SCHEMES):
        from wdcp.repository.grpc.client import GrpcRepository  # gRPC is slow to import.

        if storage_options:
            raise UsageError("A server reaches the store itself: leave out storage_options.")
        addresses, run = _addresses_and_run(url)
        # Ranks that use different servers have no folder in common.
        staged, tls = accept_staging and len(addresses) == 1, url.startswith("wdcps:")
        return GrpcRepository(addresses, run, first=rank, tls=tls, accept_staging=staged)
    return StoreBackedRepository(open_store(url, storage_options))


def is_whole_server(url: str) -> bool:
    return url.lower().startswith(_SERVER_SCHEMES) and not _addresses_and_run(url)[1]


def run_url(root: str, name: str) -> str:
    """Return the location of a run that was found under a root."""
    if root.lower().startswith(("file:/", "local:/")):
        name = quote(name, errors="surrogateescape")
    return f"{root.removesuffix('/')}/{name}" if name else root


def check_run_name(name: str) -> None:
    """Refuse a name that could leave the server's root, or reach another run's files."""
    if len(name) > _MAX_NAME_LENGTH:
        raise UsageError(f"A run's name has at most {_MAX_NAME_LENGTH} characters. Shorten it.")
    for segment in name.split("/"):
        if (
            not 0 < len(segment.encode(errors="replace")) <= 255
            or not segment.isprintable()
            or segment.startswith(".")
            or finished_name(segment.casefold()) in (*FOLDERS, MARKER)
            or re.search(r"[\\%?#]|::", segment)
        ):
            raise UsageError(
                f"{name!r} cannot name a run. Use names like my-run or team/my-run, which do not "
                f"start with a dot, hold none of \\ % ? # ::, and are not {', '.join(FOLDERS)}."
            )


def run_identity(url: str) -> str:
    """Return a key that is equal for all spellings of a run, whichever servers they name."""
    url = _lower_scheme(url)
    if url.startswith(_SERVER_SCHEMES):
        return f"wdcp:///{_addresses_and_run(url)[1]}"
    return local_path(url) or url.rstrip("/")


def _lower_scheme(url: str) -> str:
    return re.sub(r"^[A-Za-z][A-Za-z0-9+.-]*://", lambda scheme: scheme[0].lower(), url)


def _addresses_and_run(url: str) -> tuple[list[str], str]:
    servers, _, path = url.partition("://")[2].partition("/")
    if run := unquote(path).strip("/"):
        check_run_name(run)
    return [_address(server.strip(), url) for server in servers.split(",")], run


def _address(server: str, url: str) -> str:
    try:
        parts = urlsplit(f"//{server}")
        if not (host := parts.hostname):
            raise ValueError("a host is missing")
        port = parts.port or DEFAULT_PORT
    except ValueError as error:
        raise UsageError(f"Cannot read {url}: {error}. Write it like {_EXAMPLE}.") from error
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
