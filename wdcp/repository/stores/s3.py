"""A store on S3, which also detects a missing bucket and cleans up multipart uploads."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from wdcp.errors import StorageError
from wdcp.format.names import finished_name, unfinished_name
from wdcp.repository import progress
from wdcp.repository.stores.fsspec import FsspecStore


class _ReportingBody(io.RawIOBase):
    """A request's body that notes progress as it is sent, because one request can carry 50 MB."""

    def __init__(self, body: BinaryIO) -> None:
        self._body, self._progress = body, progress.current()

    def read(self, size: int = -1) -> bytes:
        self._progress.note()
        return self._body.read(size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._body.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _report_sending(params: dict[str, Any], **_: object) -> None:
    if isinstance(params["body"], io.BytesIO):
        params["body"] = _ReportingBody(params["body"])


class S3Store(FsspecStore):
    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        from fsspec.asyn import sync

        with self._requesting():
            self._fs.connect()
            events = sync(self._fs.loop, self._fs.get_s3, self._bucket).meta.events
            events.register("before-call.s3", _report_sending, unique_id=__name__)
        super().stream(path, blocks)

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        start = len(self._key_prefix(folder))
        with self._requesting():
            for page in self._pages("list_objects_v2", folder, Delimiter="/"):
                keys = [entry["Key"] for entry in page.get("Contents", ())]
                keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
                for key in keys:
                    if name := key[start:].rstrip("/"):
                        yield name, key.endswith("/")

    def unfinished(self, folder: str) -> list[str]:
        with self._requesting():
            return list(self._uploads(folder))

    def delete(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        if name == finished_name(name):
            super().delete(path)
            return
        with self._requesting(), suppress(FileNotFoundError):
            if upload := self._uploads(folder).get(name):
                self._fs.call_s3("abort_multipart_upload", Bucket=self._bucket, **upload)

    @property
    def _bucket(self) -> str:
        return self._prefix.partition("/")[0]

    def _key_prefix(self, folder: str) -> str:
        return f"{self._path(folder)}/".partition("/")[2]

    def _make_parent(self, path: str) -> None:
        """Do nothing: S3 has no folders, and `makedirs` would create a mistyped bucket."""

    def _uploads(self, folder: str) -> dict[str, dict[str, str]]:
        """Return open multipart uploads, keyed by the name of an equivalent unfinished file."""
        prefix = self._key_prefix(folder)
        return {
            unfinished_name(
                one["Key"].removeprefix(prefix),
                hashlib.sha256(one["UploadId"].encode()).hexdigest()[:16],
            ): {"Key": one["Key"], "UploadId": one["UploadId"]}
            for page in self._pages("list_multipart_uploads", folder)
            for one in page.get("Uploads", ())
        }

    def _pages(self, call: str, folder: str, **arguments: str) -> Iterator[dict[str, Any]]:
        arguments |= {"Bucket": self._bucket, "Prefix": self._key_prefix(folder)}
        while True:
            try:
                page = self._fs.call_s3(call, **arguments)
            except FileNotFoundError as error:
                # `ls` would report this as an empty folder, and so as a new run.
                raise StorageError(
                    f"The bucket {self._bucket!r} does not exist. Create it, or correct the URL."
                ) from error
            progress.note()
            yield page
            if not page.get("IsTruncated"):
                return
            markers = ("ContinuationToken", "KeyMarker", "UploadIdMarker")
            arguments |= {name: page[f"Next{name}"] for name in markers if f"Next{name}" in page}
