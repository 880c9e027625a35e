"""Files under one root, in a folder or on any fsspec file system."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from wdcp.errors import UsageError
from wdcp.repository.redaction import hiding_secrets, safe_url
from wdcp.repository.stores.base import Store, explain
from wdcp.repository.stores.fsspec import FsspecStore
from wdcp.repository.stores.local import LocalStore
from wdcp.repository.stores.s3 import S3Store

_FILE_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))(.*)", re.I | re.DOTALL)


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

    import fsspec  # It is slow to import, and a local folder does not need it.

    is_s3 = location.startswith(("s3://", "s3a://"))
    options = {**(storage_options or {}), "use_listings_cache": False}
    if is_s3:
        # wdcp does the retrying, because botocore's would advance the trainer's `random` state.
        config = options.get("config_kwargs") or {}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **config}
        # Several threads transfer at once, each over several connections.
        options["config_kwargs"].setdefault("max_pool_connections", 64)
    with hiding_secrets(location):
        try:
            filesystem, prefix = fsspec.url_to_fs(location, **options)
        except OSError as error:  # Some backends connect and log in here.
            raise explain(error, safe_url(location)) from error
        except Exception as error:
            hint = " Install wdcp with its `s3` extra." if is_s3 else ""
            raise UsageError(f"Cannot open {safe_url(location)}: {error}.{hint}") from error
    return (S3Store if is_s3 else FsspecStore)(location, filesystem, prefix)
