"""What the stores on S3, Google Cloud Storage and Azure Blob Storage have in common."""

import importlib
import random
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import ClassVar

from wdcp.repository import progress
from wdcp.repository.stores.fsspec import FsspecStore


class CloudStore(FsspecStore):
    """A store in a bucket that can delete several objects in one request."""

    _MAX_DELETIONS: ClassVar[int]

    def delete_many(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths), self._MAX_DELETIONS):
            batch, deleted = paths[start : start + self._MAX_DELETIONS], False
            with suppress(OSError), self._requesting():
                statuses = self._delete_batch([self._key(path) for path in batch])
                deleted = sum(status < 300 or status == 404 for status in statuses) == len(batch)
            if not deleted:
                # Single requests always work, or raise the error that says what is wrong.
                super().delete_many(batch)

    @abstractmethod
    def _delete_batch(self, keys: Sequence[str]) -> list[int]:
        """Delete objects in one request, and return the HTTP status for each."""

    @property
    def _bucket(self) -> str:
        return self._prefix.partition("/")[0]

    def _key(self, path: str) -> str:
        return self._path(path).partition("/")[2]

    def _key_prefix(self, folder: str) -> str:
        return f"{self._path(folder)}/".partition("/")[2]

    def _make_parent(self, path: str) -> None:
        """Do nothing: a bucket has no folders, and `makedirs` could create a mistyped bucket."""


class ReportingBody:
    """A request's body for aiohttp that notes progress as it is sent, which can take long."""

    def __init__(self, data: bytes) -> None:
        self._data, self._progress = data, progress.current()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for data in progress.slices(self._data):
            self._progress.note()
            yield data


def use_private_random(module_name: str) -> None:
    """Make a library's module draw from a generator of its own.

    A draw from the global `random` would change the training run. These libraries have no option
    for that, so their name for the `random` module is rebound to an object with the same methods.
    """
    with suppress(ImportError):  # A later version may not have the module.
        vars(importlib.import_module(module_name))["random"] = random.Random()
