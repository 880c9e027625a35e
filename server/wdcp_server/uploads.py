"""Checking an upload as it streams past. A store keeps nothing of a stream that raises."""

from collections import deque
from collections.abc import Iterator

from wdcp.errors import DamagedError, LimitError, UnavailableError, UsageError
from wdcp.format.part import LENGTH, read_summary
from wdcp.format.records import Hasher, unsealed_size
from wdcp.repository.stubs import checkpoints_pb2 as pb

# A summary names the parts that its own points into, at some 50 bytes each.
_MOST_SUMMARY_BYTES = 1 << 20


def checked_data(
    part: str, requests: Iterator[pb.UploadRequest], most_bytes: int
) -> Iterator[bytes]:
    size, hasher, tail, tail_size = 0, Hasher(), deque[bytes](), 0
    for request in requests:
        if request.HasField("end"):
            if (request.end.size, request.end.digest) != (size, hasher.digest()):
                raise UnavailableError("The upload was garbled on its way to the server.")
            _check_summary(part, size, b"".join(tail))
            return
        if not (data := request.data):
            raise UsageError("Only `data`, never empty, and `end` may follow an upload's `start`.")
        size += len(data)
        if most_bytes and size > most_bytes:
            raise LimitError(
                f"The upload is over the server's limit of {most_bytes:,} bytes for one rank's "
                "save. Have --max-upload-size raised, or divide the state among more ranks."
            )
        hasher.update(data)
        tail.append(data)
        tail_size += len(data)
        while tail_size - len(tail[0]) > _MOST_SUMMARY_BYTES:
            tail_size -= len(tail.popleft())
        yield data
    raise UnavailableError("The upload was broken off before its end.")


def _check_summary(part: str, size: int, tail: bytes) -> None:
    try:
        if size < LENGTH.size:
            raise DamagedError("it is cut short")
        length = LENGTH.unpack(tail[-LENGTH.size :])[0] + LENGTH.size
        if length > len(tail) or unsealed_size(tail[-length:]) > _MOST_SUMMARY_BYTES:
            raise DamagedError("its summary has an impossible length")
        read_summary(part, size, lambda at, count: tail[at - size :][:count])
    except DamagedError as error:
        raise UsageError(
            f"The upload did not arrive whole, or is not a wdcp part: {error}."
        ) from None
