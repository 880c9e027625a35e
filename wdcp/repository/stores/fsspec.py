"""A store on any fsspec file system. As in an object store, a finished write is durable."""

import errno
import io
import logging
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, repeat
from typing import Any, Self

from wdcp.errors import WdcpError
from wdcp.format.limits import MAX_RECORD_BYTES
from wdcp.format.names import LEASES, lease_name, unfinished_name
from wdcp.repository import progress
from wdcp.repository.interface import Range
from wdcp.repository.redaction import hiding_secrets, safe_url
from wdcp.repository.stores import pieces
from wdcp.repository.stores.base import Store

_USUAL_RECORD_BYTES = 2 << 20
# The most that one read has in flight, and so holds in addition to its result.
_MAX_GROUP_BYTES = 128 << 20
# A part's last bytes hold the digests of all the others.
_TAIL_BYTES = 64 << 10
# gcsfs reports these statuses only by the start of a message.
_STATUS_TEXTS = {"Forbidden": 403, "Bad Request": 400}
_LASTING_STATUSES = {400: errno.EINVAL, 401: errno.EACCES, 403: errno.EACCES, 405: errno.ENOSYS}
_LASTING_CLASSES = {
    "Credential": errno.EACCES,
    "Authentication": errno.EACCES,
    "NotImplementedError": errno.ENOSYS,
    "ParamValidationError": errno.EINVAL,
    "TypeError": errno.EINVAL,
}
# s3fs reports these as bad arguments, although they may pass. A bare status has no known cause.
_PASSING_CODES = re.compile(
    r"\((BadDigest|IncompleteBody|InvalidPart|PreconditionFailed|TokenRefreshRequired|4\d\d)\)"
)

logger = logging.getLogger("wdcp")


class FsspecStore(Store):
    # A read shows no progress until it ends, so the first one is small in case the link is slow.
    _first_read_bytes = 1 << 20

    def __init__(self, url: str, filesystem: Any, prefix: str, root: str = "") -> None:
        # Errors name the root, and a server passes them on to its clients.
        self._url, self.root = url, root or safe_url(url).rstrip("/")
        self._fs, self._prefix = filesystem, prefix.rstrip("/")
        self._probed = False
        self._reads = progress.Pacer(self._first_read_bytes)
        self._sender = pieces.Sender()

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        with self._requesting(), suppress(FileNotFoundError):
            for entry in self._fs.ls(self._path(folder), detail=True):
                if (path := entry["name"].rstrip("/")) != self._path(folder):
                    yield path.rpartition("/")[2], entry["type"] == "directory"

    def within(self, folder: str) -> Self:
        root = f"{self.root}/{folder}".rstrip("/")
        return type(self)(self._url, self._fs, self._path(folder), root)

    def read(self, path: str, ranges: Sequence[Range]) -> bytes:
        data = io.BytesIO()
        # A record is read up to its greatest possible size, and nearly always ends in one request.
        may_be_short = list(ranges) == [(0, MAX_RECORD_BYTES)]

        def group_bytes() -> int:
            if may_be_short and not data.tell():
                return min(self._reads.size, _USUAL_RECORD_BYTES)
            return min(self._reads.size, _MAX_GROUP_BYTES)

        for group in progress.group_ranges(ranges, group_bytes):
            start = time.monotonic()
            with self._requesting():
                got = sum(map(data.write, self._read_group(path, pieces.spread(group))))
            self._reads.record(got, time.monotonic() - start)
            if got < sum(size for _, size in group):
                break
        return data.getvalue()

    def size(self, path: str) -> int:
        with self._requesting():
            return int(self._fs.size(self._path(path)))

    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        with self._requesting():
            if durable and not self._probed:
                self._probe()
            self._create(path, data)

    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        size, tail = 0, b""

        def measured(piece: bytes) -> bytes:
            nonlocal size, tail
            size, tail = size + len(piece), (tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            return piece

        first_size = next(sizes := self._piece_sizes())
        remaining = map(measured, pieces.cut(blocks, chain([first_size], sizes)))
        first = next(remaining, b"")
        try:
            if len(first) < first_size:
                with self._requesting():
                    self._create(path, first)
            else:
                self._create_from_pieces(path, chain([first], remaining))
        except FileExistsError:
            # A backend repeats a request whose reply was lost, and then finds its own file.
            if self.size(path) != size or self.read(path, [(size - len(tail), len(tail))]) != tail:
                raise

    def delete(self, path: str) -> None:
        with self._requesting(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))

    def delete_many(self, paths: Sequence[str]) -> None:
        # Quick deletions must not make the uploads' sender take a slow link for a fast one.
        pieces.Sender().map(self.delete, paths)

    def _piece_sizes(self) -> Iterator[int]:
        """Yield the sizes of an upload's pieces. A file shorter than the first is one request."""
        # Object stores are asynchronous. The others, such as SFTP, show progress with every write.
        return pieces.growing_sizes() if self._fs.async_impl else repeat(progress.PIECE_BYTES)

    def _create_from_pieces(self, path: str, contents: Iterator[bytes]) -> None:
        """Write a large file, which must appear whole or not at all, and never replace another.

        A store with multipart uploads overrides this, and sends pieces with `self._sender`. An
        exception from `contents` is not the store's, so take pieces outside `_requesting`.
        """
        temporary = self._path(unfinished_name(path, secrets.token_hex(8)))
        with self._requesting():
            self._make_parent(path)
            file = self._fs.open(temporary, "wb")
        try:
            for data in contents:
                with self._requesting():
                    file.write(data)
            with self._requesting():
                file.close()
                self._refuse_existing(path)
                self._fs.mv(temporary, self._path(path))
        except BaseException:
            with suppress(Exception):
                file.close()
            with suppress(Exception):
                self._fs.rm_file(temporary)
            raise

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        """Note a request's success as progress, and turn its failure into an `OSError`."""
        with hiding_secrets(self._url):
            try:
                yield
            except WdcpError:
                raise
            except Exception as error:
                if (converted := as_os_error(error)) is error:
                    raise
                raise converted from error
        progress.note()

    def _read_group(self, path: str, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Request the ranges at once, and yield their bytes up to the end of the file."""
        for (offset, size), block in zip(ranges, self._read_ranges(path, ranges), strict=True):
            if isinstance(block, BaseException):
                # Object stores reject a range that starts past the end. That is not an outage.
                if isinstance(block, FileNotFoundError) or self.size(path) > offset:
                    raise block
                return
            yield block
            if len(block) < size:
                return

    def _read_ranges(self, path: str, ranges: Sequence[Range]) -> list[bytes | BaseException]:
        """Return each range's bytes, or the error that its request ended with."""
        starts, ends = [at for at, _ in ranges], [at + size for at, size in ranges]
        return list(self._fs.cat_ranges([self._path(path)] * len(ranges), starts, ends))

    def _path(self, path: str) -> str:
        return f"{self._prefix}/{path}" if path else self._prefix

    def _make_parent(self, path: str) -> None:
        self._fs.makedirs(self._path(path).rpartition("/")[0], exist_ok=True)

    def _create(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        with self._creating(path):
            self._fs.pipe_file(self._path(path), data, mode="create")

    @contextmanager
    def _creating(self, path: str) -> Iterator[None]:
        """Recognise a conditional write's lost race, which outside AWS may be a bad argument."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.EINVAL:
                self._refuse_existing(path)
            raise

    def _refuse_existing(self, path: str) -> None:
        if self._fs.exists(self._path(path)):
            raise FileExistsError(errno.EEXIST, "The file exists", path)

    def _probe(self) -> None:
        # Test conditional writes on an expired lease, which a sweep removes if we die here.
        path = f"{LEASES}/{lease_name(0, secrets.token_hex(8))}"
        self._create(path, b"probe")
        with suppress(FileExistsError):
            self._create(path, b"probe")
            logger.warning(
                "%s ignores conditional writes, so two writers that commit at the same instant "
                "may not be noticed. Make sure that only one job saves there.",
                self.root,
            )
        self.delete(path)
        self._probed = True


def as_os_error(error: Exception) -> OSError:
    """Give a backend's exception the errno that says whether a retry could succeed."""
    if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
        if error.errno == errno.EINVAL and _PASSING_CODES.search(str(error.__cause__)):
            return OSError(errno.EIO, error.strerror)
        return error
    kind, text = type(error).__name__, str(error)
    statuses = [getattr(error, name, None) for name in ("code", "status", "status_code")]
    statuses += [status for start, status in _STATUS_TEXTS.items() if text.startswith(start)]
    codes = [code for status, code in _LASTING_STATUSES.items() if status in statuses]
    codes += [code for name, code in _LASTING_CLASSES.items() if name in kind]
    return OSError(next(iter(codes), errno.EIO), text if kind == "OSError" else f"{kind}: {text}")
