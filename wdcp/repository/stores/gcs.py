"""A store on Google Cloud Storage, which sends a large file in parallel and then composes it."""

import errno
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import quote

from wdcp.errors import StorageError
from wdcp.format.names import unfinished_name
from wdcp.repository.stores.cloud import CloudStore, ReportingBody, use_private_random

_MAX_SOURCES = 32
_BINARY = "application/octet-stream"
_BOUNDARY = "wdcp-batch"


@cache
def filesystem_class() -> Any:
    """Return a gcsfs file system that tries each request once, because wdcp does the retrying."""
    # The default class also makes gRPC calls, whose retries draw from the global `random`.
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import HttpError, is_retriable

    use_private_random("google.auth._exponential_backoff")
    request_once = GCSFileSystem._request.__wrapped__

    class FileSystem(GCSFileSystem):  # type: ignore[misc]
        async def _request(self, *arguments: object, **options: object) -> Any:
            try:
                reply = await request_once(self, *arguments, **options)
            except HttpError as error:
                if is_retriable(error):  # That includes a failure to renew the access token.
                    raise OSError(errno.EIO, str(error)) from error
                raise
            if (status := reply[0]) >= 400:  # gcsfs takes 499, a cancelled request, for success.
                raise OSError(errno.EIO, f"HTTP status {status}")
            return reply

    return FileSystem


class GcsStore(CloudStore):
    _MAX_DELETIONS = 100

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        prefix, token = self._key_prefix(folder), None
        while True:
            with self._requesting(), self._needing_bucket():
                page = self._call("GET", "b/{}/o", prefix=prefix, delimiter="/", pageToken=token)
            for key in [item["name"] for item in page.get("items", ())] + page.get("prefixes", []):
                if name := key.removeprefix(prefix).rstrip("/"):
                    yield name, key.endswith("/")
            if not (token := page.get("nextPageToken")):
                return

    def size(self, path: str) -> int:
        with self._requesting():  # gcsfs would also list the path, in case it is a folder.
            return int(self._call("GET", "b/{}/o/{}", self._key(path))["size"])

    def _create(self, path: str, data: bytes) -> None:
        with self._needing_bucket():
            self._call(
                "POST",
                self._fs.base.replace("/storage/v1/", "/upload/storage/v1/b/{}/o"),
                uploadType="media",
                name=self._key(path),
                ifGenerationMatch=0,
                headers={"Content-Type": _BINARY, "Content-Length": str(len(data))},
                data=ReportingBody(data),
            )

    def _create_from_pieces(self, path: str, contents: Iterator[bytes]) -> None:
        temporaries: list[str] = []

        def new_temporary() -> str:
            temporaries.append(name := unfinished_name(path, secrets.token_hex(8)))
            return name

        def send(data: bytes) -> str:
            with self._requesting():
                self._create(name := new_temporary(), data)
            return name

        try:
            sources = self._sender.map(send, contents)
            while len(sources) > _MAX_SOURCES:
                starts = range(0, len(sources), _MAX_SOURCES)
                groups = [sources[start : start + _MAX_SOURCES] for start in starts]
                sources = self._sender.map(lambda one: self._compose(new_temporary(), one), groups)
            self._compose(path, sources)
        finally:
            with suppress(OSError):  # If this fails, garbage collection deletes them.
                self.delete_many(temporaries)

    def _compose(self, path: str, sources: Sequence[str]) -> str:
        """Create a file that is the concatenation of others, and return its path."""
        body = {
            "sourceObjects": [{"name": self._key(source)} for source in sources],
            "destination": {"contentType": _BINARY},
        }
        with self._requesting():
            self._call("POST", "b/{}/o/{}/compose", self._key(path), ifGenerationMatch=0, json=body)
        return path

    def _delete_batch(self, keys: Sequence[str]) -> list[int]:
        # gcsfs can send a batch too, but it then retries with the global `random`.
        requests = "".join(
            f"--{_BOUNDARY}\r\nContent-Type: application/http\r\n\r\n"
            f"DELETE /storage/v1/b/{self._bucket}/o/{quote(key, safe='')} HTTP/1.1\r\n\r\n\r\n"
            for key in keys
        )
        _, reply = self._fs.call(
            "POST",
            self._fs.batch_url_base,
            headers={"Content-Type": f"multipart/mixed; boundary={_BOUNDARY}"},
            data=f"{requests}--{_BOUNDARY}--",
        )
        return [int(status) for status in re.findall(rb"^HTTP/[\d.]+ (\d+)", reply, re.MULTILINE)]

    def _call(self, method: str, template: str, *names: str, **arguments: object) -> Any:
        """Call the JSON API. The template's first `{}` stands for the bucket."""
        return self._fs.call(method, template, self._bucket, *names, json_out=True, **arguments)

    @contextmanager
    def _needing_bucket(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            # gcsfs's `ls` would report this as an empty folder, and so as a new run.
            raise StorageError(
                f"The bucket {self._bucket!r} does not exist. Create it, or correct the URL."
            ) from error
