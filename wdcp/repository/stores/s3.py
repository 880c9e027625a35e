"""A store on S3, with parallel multipart uploads, batched deletion and a check of the bucket."""

import asyncio
import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from wdcp.errors import StorageError
from wdcp.format.names import finished_name, unfinished_name
from wdcp.repository import progress
from wdcp.repository.interface import Range
from wdcp.repository.stores import pieces
from wdcp.repository.stores.cloud import CloudStore

_MAX_PIECES = 10_000
_SMALL_BODY_BYTES = 1 << 20
_R2_DOMAIN = ".r2.cloudflarestorage.com"


class _ReportingBody(io.RawIOBase):
    """A request's body that notes progress as it is sent, because that can take long."""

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


def _prepare_request(params: dict[str, Any], **_: object) -> None:
    if not isinstance(body := params["body"], io.BytesIO):
        return
    if len(body.getvalue()) > _SMALL_BODY_BYTES:
        params["body"] = _ReportingBody(body)
    else:
        # botocore would ask for permission to send the body, which costs a round trip.
        params["headers"].pop("Expect", None)


def _is_upload(path: str) -> bool:
    """Whether a path stands for an open multipart upload, as those from `unfinished` do."""
    name = path.rpartition("/")[2]
    return name != finished_name(name)


class S3Store(CloudStore):
    _MAX_DELETIONS = 1000
    # Reads note progress as their bytes arrive, so they need not start small.
    _first_read_bytes = 32 << 20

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
        if not _is_upload(path):
            super().delete(path)
            return
        folder, _, name = path.rpartition("/")
        with self._requesting(), suppress(FileNotFoundError):
            if upload := self._uploads(folder).get(name):
                self._call("abort_multipart_upload", **upload)

    def delete_many(self, paths: Sequence[str]) -> None:
        super().delete_many([path for path in paths if not _is_upload(path)])
        for path in filter(_is_upload, paths):
            self.delete(path)

    def _delete_batch(self, keys: Sequence[str]) -> list[int]:
        objects = [{"Key": key} for key in keys]
        reply = self._call("delete_objects", Delete={"Objects": objects, "Quiet": True})
        return [] if reply.get("Errors") else [HTTPStatus.NO_CONTENT] * len(keys)

    def _read_ranges(self, path: str, ranges: Sequence[Range]) -> list[bytes | BaseException]:
        from fsspec.asyn import sync

        call, where = progress.current(), {"Bucket": self._bucket, "Key": self._key(path)}

        async def get(offset: int, size: int) -> bytes:
            span, blocks = f"bytes={offset}-{offset + size - 1}", []
            body = (await self._fs._call_s3("get_object", **where, Range=span))["Body"]
            with closing(body):
                while block := await body.read(progress.PIECE_BYTES):
                    call.note()
                    blocks.append(block)
            return b"".join(blocks)

        async def get_all() -> list[bytes | BaseException]:
            return await asyncio.gather(*itertools.starmap(get, ranges), return_exceptions=True)

        return list(sync(self._fs.loop, get_all))

    def _create(self, path: str, data: bytes) -> None:
        self._client()
        with self._creating(path):
            self._call("put_object", Key=self._key(path), Body=data, IfNoneMatch="*")

    def _piece_sizes(self) -> Iterator[int]:
        with self._requesting():
            host = urlsplit(self._client().meta.endpoint_url).hostname or ""
        # Cloudflare R2 needs equal pieces, so there they must be large from the start.
        if host.endswith(_R2_DOMAIN) or self._fs.fixed_upload_size:
            return itertools.repeat(self._fs.default_block_size)
        return pieces.growing_sizes(min(self._fs.default_block_size, pieces.FIRST_PIECE_BYTES))

    def _create_from_pieces(self, path: str, contents: Iterator[bytes]) -> None:
        with self._requesting():
            begun = self._call("create_multipart_upload", Key=self._key(path))
        upload = {"Key": self._key(path), "UploadId": begun["UploadId"]}
        receipt_fields = "ETag", f"Checksum{begun.get('ChecksumAlgorithm')}"

        def send(numbered: tuple[int, bytes]) -> dict[str, Any]:
            number, data = numbered
            if number > _MAX_PIECES:
                raise StorageError(
                    f"{self.root} takes a file in at most {_MAX_PIECES:,} pieces, and this save "
                    "needs more. Set a larger `default_block_size` in `storage_options`."
                )
            with self._requesting():
                reply = self._call("upload_part", **upload, PartNumber=number, Body=data)
            return {"PartNumber": number} | {f: reply[f] for f in receipt_fields if f in reply}

        try:
            receipts = {"Parts": self._sender.map(send, enumerate(contents, 1))}
            with self._requesting(), self._creating(path):
                self._call(
                    "complete_multipart_upload", **upload, MultipartUpload=receipts, IfNoneMatch="*"
                )
        except BaseException:
            with suppress(Exception):  # If this fails too, garbage collection aborts the upload.
                self._call("abort_multipart_upload", **upload)
            raise

    def _client(self) -> Any:
        """Return botocore's client for the bucket, set up to pass writes to `_prepare_request`."""
        from fsspec.asyn import sync

        self._fs.connect()
        client = sync(self._fs.loop, self._fs.get_s3, self._bucket)
        client.meta.events.register_last("before-call.s3", _prepare_request, unique_id=__name__)
        return client

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        try:
            return dict(self._fs.call_s3(method, Bucket=self._bucket, **arguments))
        except FileNotFoundError as error:
            if "UploadId" in arguments:
                raise
            # s3fs's `ls` would report this as an empty folder, and so as a new run.
            raise StorageError(
                f"The bucket {self._bucket!r} does not exist. Create it, or correct the URL."
            ) from error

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
        while True:
            page = self._call(call, Prefix=self._key_prefix(folder), **arguments)
            progress.note()
            yield page
            if not page.get("IsTruncated"):
                return
            markers = ("ContinuationToken", "KeyMarker", "UploadIdMarker")
            arguments |= {name: page[f"Next{name}"] for name in markers if f"Next{name}" in page}
