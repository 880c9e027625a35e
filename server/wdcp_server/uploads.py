"""Validates an upload as it streams to the store, which keeps nothing if a check fails."""

from collections import deque
from collections.abc import Iterator

from wdcp.errors import DamagedError, LimitError, UnavailableError, UsageError
from wdcp.format.limits import MAX_RECORD_BYTES
from wdcp.format.part import LENGTH, read_summary
from wdcp.format.records import DIGEST_BYTES, Hasher, digest_of, unsealed_size
from wdcp.repository.grpc.stubs import checkpoints_pb2 as pb

# The summary must fit in the tail. The index also fits, up to about 30,000 chunks.
_TAIL_BYTES = 1 << 20
_SHORT_BLOCK = 4096


class _Tail:
    """The last bytes of a stream, and the hash of those before them."""

    def __init__(self) -> None:
        self.start = self.end = 0
        self._blocks, self._hasher = deque[bytes](), Hasher()

    def add(self, data: bytes) -> None:
        self.end += len(data)
        if self._blocks and len(self._blocks[-1]) < _SHORT_BLOCK:
            data = self._blocks.pop() + data
        self._blocks.append(data)
        while self.end - self.start - len(self._blocks[0]) >= _TAIL_BYTES:
            self._hasher.update(oldest := self._blocks.popleft())
            self.start += len(oldest)

    def read(self, offset: int, size: int) -> bytes:
        if len(self._blocks) != 1:
            self._blocks = deque([b"".join(self._blocks)])
        return self._blocks[0][max(offset - self.start, 0) : max(offset + size - self.start, 0)]

    def digest_up_to(self, offset: int) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(self.read(self.start, offset - self.start))
        return hasher.digest()


def checked_data(
    part: str, requests: Iterator[pb.UploadRequest], max_bytes: int
) -> Iterator[bytes]:
    """Yield an upload's data, and raise unless it ends as a complete, valid part."""
    tail = _Tail()
    for request in requests:
        if request.HasField("end"):
            if (request.end.size, request.end.digest) != (tail.end, tail.digest_up_to(tail.end)):
                raise UnavailableError("The upload was garbled on its way to the server.")
            try:
                _check_part(part, tail)
            except DamagedError as error:
                raise UsageError(
                    f"The upload did not arrive whole, or is not a wdcp part: {error}."
                ) from None
            return
        if not (data := request.data):
            raise UsageError("Only `data`, never empty, and `end` may follow an upload's `start`.")
        tail.add(data)
        if max_bytes and tail.end > max_bytes:
            raise LimitError(
                f"The upload is over the server's limit of {max_bytes:,} bytes for one rank's "
                "save. Have --max-upload-size raised, or divide the state among more ranks."
            )
        yield data
    raise UnavailableError("The upload was broken off before its end.")


def _check_part(part: str, tail: _Tail) -> None:
    """Run the checks that need only the tail. Parsing the index is left to the cache."""
    if tail.end < LENGTH.size:
        raise DamagedError("it is cut short")
    length = LENGTH.unpack(tail.read(tail.end - LENGTH.size, LENGTH.size))[0] + LENGTH.size
    if (
        length > tail.end - tail.start
        or unsealed_size(tail.read(tail.end - length, length)) > _TAIL_BYTES
    ):
        raise DamagedError("its summary has an impossible length")
    summary, _ = read_summary(part, tail.end, tail.read)
    if summary.body_size < tail.start:
        return
    if tail.digest_up_to(summary.body_size) != summary.body_digest:
        raise DamagedError("its chunks are not the ones that its summary describes")
    index = tail.read(summary.body_size, summary.index_size)
    if {digest_of(index), Hasher(index[:-DIGEST_BYTES]).digest()} != {summary.index_digest}:
        raise DamagedError("its index is not the one that its summary describes")
    if not 0 <= unsealed_size(index) <= MAX_RECORD_BYTES:
        raise DamagedError("its index expands to an impossible size")
