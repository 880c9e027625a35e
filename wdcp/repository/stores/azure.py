"""A store on Azure Blob Storage, which sends a large file as blocks in parallel."""

import errno
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from wdcp.errors import StorageError
from wdcp.repository.stores.cloud import CloudStore, ReportingBody, use_private_random
from wdcp.repository.stores.fsspec import as_os_error

_SMALL_BODY_BYTES = 1 << 20
_NO_CONTAINER = {"ContainerNotFound", "InvalidResourceName"}
_ERRNOS = {
    "BlobAlreadyExists": errno.EEXIST,
    "ConditionNotMet": errno.EEXIST,
    "BlobNotFound": errno.ENOENT,
    "InvalidBlockList": errno.EIO,  # Blocks were lost, and can be sent again.
}


@cache
def filesystem_class() -> Any:
    """Return an adlfs file system that tries each request once, because wdcp does the retrying."""
    from adlfs import AzureBlobFileSystem

    # These draw a number for each access token, and a MIME boundary for each batch of deletions.
    use_private_random("azure.core.pipeline.policies._authentication_async")
    use_private_random("email.generator")

    class FileSystem(AzureBlobFileSystem):  # type: ignore[misc]
        def do_connect(self) -> None:
            if not (self.connection_string or self.account_name):
                raise ValueError(
                    "no storage account is named. Set AZURE_STORAGE_ACCOUNT_NAME or "
                    "AZURE_STORAGE_CONNECTION_STRING, or give `account_name` in `storage_options`"
                )
            super().do_connect()
            # Its first retry would come after 15 s of silence, and adlfs has no option for this.
            self.service_client._config.retry_policy.total_retries = 0

    return FileSystem


class AzureStore(CloudStore):
    _MAX_DELETIONS = 256

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        prefix = self._key_prefix(folder)
        pages = self._container.walk_blobs(prefix or None, **self._fs._timeout_kwargs).by_page()

        async def next_page() -> list[str]:
            return [entry.name async for entry in await anext(pages)]

        while True:
            with self._requesting():
                keys = self._wait(next_page)
            for key in keys:
                if name := key.removeprefix(prefix).rstrip("/"):
                    yield name, key.endswith("/")
            if not pages.continuation_token:
                return

    def _create(self, path: str, data: bytes) -> None:
        if len(data) > _SMALL_BODY_BYTES:
            # Only a block can report its progress while it is sent.
            self._create_from_pieces(path, iter([data]))
        else:
            with self._requesting():
                self._call(self._blob(path).upload_blob, data, overwrite=False)

    def _create_from_pieces(self, path: str, contents: Iterator[bytes]) -> None:
        from azure.core import MatchConditions

        blob = self._blob(path)

        def send(data: bytes) -> str:
            block = secrets.token_hex(16)
            with self._requesting():
                self._call(blob.stage_block, block, ReportingBody(data), length=len(data))
            return block

        # No blob appears before the commit, and Azure discards uncommitted blocks after a week.
        blocks = self._sender.map(send, contents)
        with self._requesting():
            self._call(blob.commit_block_list, blocks, match_condition=MatchConditions.IfMissing)

    def _delete_batch(self, keys: Sequence[str]) -> list[int]:
        async def delete() -> list[int]:
            replies = await self._container.delete_blobs(*keys, raise_on_any_failure=False)
            return [reply.status_code async for reply in replies]

        return list(self._wait(delete))

    @property
    def _container(self) -> Any:
        return self._fs.service_client.get_container_client(self._bucket)

    def _blob(self, path: str) -> Any:
        return self._container.get_blob_client(self._key(path))

    def _call(self, method: Callable[..., Any], *arguments: object, **options: object) -> None:
        self._wait(partial(method, *arguments, **options, **self._fs._timeout_kwargs))

    def _wait(self, function: Callable[[], Awaitable[Any]]) -> Any:
        from fsspec.asyn import sync

        return sync(self._fs.loop, function)

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        """Also recognise Azure's error codes, and shorten its messages to one line."""
        from azure.core.exceptions import ClientAuthenticationError, HttpResponseError

        with super()._requesting():
            try:
                yield
            except HttpResponseError as error:
                code = getattr(error, "error_code", "")
                if code in _NO_CONTAINER:
                    # adlfs's `ls` would report this as an empty folder, and so as a new run.
                    raise StorageError(
                        f"The container {self._bucket!r} does not exist. "
                        "Create it, or correct the URL."
                    ) from error
                number = _ERRNOS.get(code) or as_os_error(error).errno
                if isinstance(error, ClientAuthenticationError):  # It may have no status.
                    number = errno.EACCES
                text = error.message.partition("\n")[0].rstrip(".")
                raise OSError(number, text or f"HTTP status {error.status_code}") from error
