"""Files under one root, in a folder or on any fsspec file system."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from wdcp.errors import UsageError
from wdcp.repository.redaction import hiding_secrets, safe_url
from wdcp.repository.stores import azure, gcs
from wdcp.repository.stores.base import Store, explain
from wdcp.repository.stores.fsspec import FsspecStore
from wdcp.repository.stores.local import LocalStore
from wdcp.repository.stores.s3 import S3Store

_FILE_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))(.*)", re.I | re.DOTALL)
# The extra that each scheme needs, and the kind of store that goes with that extra.
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}
_STORES: dict[str | None, type[FsspecStore]] = {
    "s3": S3Store,
    "gcs": gcs.GcsStore,
    "azure": azure.AzureStore,
    None: FsspecStore,
}


def local_path(location: str) -> str | None:
    """Return a local location's absolute path, or None if the location is not local."""
    if url := _FILE_URL.fullmatch(location):
        location = unquote(url[1], errors="surrogateescape")
    elif "://" in location:
        return None
    return os.path.abspath(os.path.expanduser(location))


def open_store(location: str, storage_options: Mapping[str, Any] | None = None) -> Store:
    if path := local_path(location):
        return LocalStore(path)

    extra = _EXTRAS.get(location.partition("://")[0])
    options = {**(storage_options or {}), "use_listings_cache": False}
    with hiding_secrets(location):
        try:
            filesystem, prefix = _connect(extra, location, options)
        except OSError as error:  # Some backends connect and log in here.
            raise explain(error, safe_url(location)) from error
        except Exception as error:
            cause = f"{str(error).rstrip('.')}."
            if extra and isinstance(error, ImportError):
                cause += f' Install the `{extra}` extra with `pip install "wdcp[{extra}]"`.'
            raise UsageError(f"Cannot open {safe_url(location)}: {cause}") from error
    return _STORES[extra](location, filesystem, prefix)


def _connect(extra: str | None, url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """Return a URL's file system, set up for wdcp, and the path within it."""
    import fsspec  # It is slow to import, and a local folder does not need it.

    if extra in ("gcs", "azure"):
        kind = (gcs if extra == "gcs" else azure).filesystem_class()
        return kind(**kind._get_kwargs_from_urls(url) | options), kind._strip_protocol(url)
    if extra == "s3":
        # wdcp does the retrying, because botocore's would advance the trainer's `random` state.
        # Several threads transfer at once, each over several connections.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        options = options | {"config_kwargs": config | (options.get("config_kwargs") or {})}
    filesystem, prefix = fsspec.url_to_fs(url, **options)
    return filesystem, prefix
