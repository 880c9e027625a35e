"""A store on any fsspec file system. As in an object store, a finished write is durable."""

import errno
import logging
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from wdcp.errors import WdcpError
from wdcp.format.names import LEASES, lease_name
from wdcp.repository.interface import Range
from wdcp.repository.stores.base import Store

logger = logging.getLogger("wdcp")


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Convert to `OSError` the SDK exceptions that fsspec's backends let through."""
    try:
        yield
    except (OSError, WdcpError):
        raise
    except Exception as error:
        code = errno.EACCES if "Credential" in type(error).__name__ else errno.EIO
        raise OSError(code, f"{type(error).__name__}: {error}") from error


class FsspecStore(Store):
    def __init__(self, root: str, filesystem: Any, prefix: str) -> None:
        self.root = root
        self._fs, self._prefix = filesystem, prefix.rstrip("/")
        self._probed = False

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        with as_os_errors(), suppress(FileNotFoundError):
            for entry in self._fs.ls(self._path(folder), detail=True):
                if (path := entry["name"].rstrip("/")) != self._path(folder):
                    yield path.rpartition("/")[2], entry["type"] == "directory"

    def within(self, folder: str) -> Self:
        return type(self)(f"{self.root}/{folder}".rstrip("/"), self._fs, self._path(folder))

    @as_os_errors()
    def read(self, path: str, ranges: Sequence[Range]) -> bytes:
        path, ranges = self._path(path), [(at, size) for at, size in ranges if size]
        starts, ends = [at for at, _ in ranges], [at + size for at, size in ranges]
        try:
            blocks = self._fs.cat_ranges([path] * len(ranges), starts, ends) if ranges else []
            for block in blocks:
                if isinstance(block, Exception):  # `cat_ranges` returns its errors.
                    raise block
            return b"".join(blocks)
        except OSError:
            # Object stores reject a range that starts past the end. That is not an outage.
            if self._fs.size(path) <= max(starts):
                return b""
            raise

    @as_os_errors()
    def size(self, path: str) -> int:
        return int(self._fs.size(self._path(path)))

    @as_os_errors()
    def create(self, path: str, data: bytes, *, durable: bool = True) -> None:
        if durable and not self._probed:
            self._probe()
        self._create(path, data)

    @as_os_errors()
    def stream(self, path: str, blocks: Iterable[bytes]) -> None:
        if self._fs.exists(self._path(path)):
            raise FileExistsError(errno.EEXIST, "The file exists", path)
        self._make_parent(path)
        # A `with` block would publish a truncated file after an exception.
        file = self._fs.open(self._path(path), "wb")
        try:
            for block in blocks:
                file.write(block)
            file.close()
        except BaseException:
            with suppress(Exception):
                file.discard()
            with suppress(Exception):
                file.closed = True
            with suppress(Exception):
                self._fs.rm_file(self._path(path))
            raise

    @as_os_errors()
    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))

    def _path(self, path: str) -> str:
        return f"{self._prefix}/{path}" if path else self._prefix

    def _make_parent(self, path: str) -> None:
        self._fs.makedirs(self._path(path).rpartition("/")[0], exist_ok=True)

    def _create(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        try:
            self._fs.pipe_file(self._path(path), data, mode="create")
        except OSError as error:
            # Outside AWS, a lost race may be reported as a bad argument.
            if error.errno == errno.EINVAL and self._fs.exists(self._path(path)):
                raise FileExistsError(errno.EEXIST, "The file exists", path) from error
            raise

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
