"""From what people type to a repository."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from wdcp.errors import UsageError
from wdcp.format.names import FOLDERS, MARKER
from wdcp.repository.interface import Repository
from wdcp.repository.stored import StoredRepository
from wdcp.repository.stores import open_store

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

DEFAULT_PORT = 7411
_EXAMPLE = f"wdcp://localhost:{DEFAULT_PORT}/my-run"
# `Path("s3://bucket")` has lost a slash, and would quietly become a local folder.
_MANGLED_URL = re.compile(r"(wdcps?|s3a?|gs|gcs|abfs|az):/(?!/)")
_BARE_ADDRESS = re.compile(r"[\w.-]+:[0-9]{2,5}(/|$)")


def open_repository(
    location: Location, storage_options: StorageOptions = None, rank: int = 0
) -> Repository:
    if not isinstance(location, str | os.PathLike) or not (url := os.fspath(location)):
        raise UsageError(f"A run is a folder or a URL such as {_EXAMPLE}, not {location!r}.")
    if url.startswith("wdcp://"):
        from wdcp.repository.remote import RemoteRepository  # gRPC is slow to import.

        if storage_options:
            raise UsageError("A server reaches the store itself: leave out storage_options.")
        return RemoteRepository(*_addresses_and_run(url), first=rank)
    if url.startswith("wdcps://"):
        raise UsageError("This wdcp has no TLS. Use wdcp:// with a server on this machine.")
    if _MANGLED_URL.match(url):
        raise UsageError(f"Did you mean {url.replace(':/', '://', 1)}? Give a URL as a string.")
    if _BARE_ADDRESS.match(url):
        raise UsageError(f"For a server write wdcp://{url}, and for a folder ./{url}.")
    if "\0" in url:
        raise UsageError(f"{url!r} holds a NUL character, which no location can.")
    return StoredRepository(open_store(url, storage_options))


def check_run_name(name: str) -> None:
    """A name must stay under the server's root, and out of every other run's files."""
    for segment in name.split("/"):
        if (
            not 0 < len(segment.encode(errors="replace")) <= 255
            or not segment.isprintable()
            or segment.startswith(".")
            or segment in (*FOLDERS, MARKER)
            or re.search(r"[\\%?#]|::", segment)
        ):
            raise UsageError(
                f"{name!r} cannot name a run. Use names like my-run or team/my-run, which do not "
                f"start with a dot, hold none of \\ % ? # ::, and are not {', '.join(FOLDERS)}."
            )


def run_identity(url: str) -> str:
    """The same for all who name one run, though each may reach it by other servers."""
    if url.startswith("wdcp://"):
        return f"wdcp:///{_addresses_and_run(url)[1]}"
    return url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url))


def _addresses_and_run(url: str) -> tuple[list[str], str]:
    servers, _, path = url.removeprefix("wdcp://").partition("/")
    if not (run := unquote(path).strip("/")) or set("?#") & set(url) or "@" in servers:
        raise UsageError(f"A server's URL is a host and a run's name, like {_EXAMPLE}.")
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
