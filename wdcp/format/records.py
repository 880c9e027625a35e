"""The encoding of all metadata: magic, version, zstd-compressed MessagePack, and a digest."""

from typing import Annotated, TypeVar

import msgspec
import xxhash
import zstandard

from wdcp.errors import DamagedError, UnstorableError, VersionError
from wdcp.format.limits import MAX_RECORD_BYTES

FORMAT_VERSION = 1
# A commit with no checkpoint has its own version, because format 1 defines that as damage.
EMPTY_COMMIT_VERSION = 0
# A commit whose ids have run ahead of its number. A writer of format 1 would put ids out of order.
FORWARDED_COMMIT_VERSION = 2
DIGEST_BYTES = 16
_MAGIC = b"wdcp"
_HEADER_BYTES = len(_MAGIC) + 1

BytesLike = bytes | bytearray | memoryview
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Digest = Annotated[bytes, msgspec.Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
Hasher = xxhash.xxh3_128

T = TypeVar("T")


def seal(record: msgspec.Struct, version: int = FORMAT_VERSION, *, level: int = 3) -> bytes:
    packed = msgspec.msgpack.encode(record)
    if len(packed) > MAX_RECORD_BYTES:
        raise UnstorableError(
            f"The names and plain values come to {len(packed):,} bytes, over the limit of "
            f"{MAX_RECORD_BYTES:,}. Keep long lists of numbers in tensors or arrays."
        )
    sealed = _MAGIC + bytes([version]) + zstandard.compress(packed, level)
    return sealed + Hasher(sealed).digest()


def digest_of(sealed: bytes) -> bytes:
    return sealed[-DIGEST_BYTES:]


def version_of(sealed: bytes) -> int | None:
    return sealed[len(_MAGIC)] if len(sealed) >= _HEADER_BYTES else None


def unseal(sealed: bytes, kind: type[T], version: int = FORMAT_VERSION) -> T:
    content = sealed[:-DIGEST_BYTES]
    if len(content) < _HEADER_BYTES or not content.startswith(_MAGIC):
        raise DamagedError("it is cut short, or is not a wdcp record")
    if Hasher(content).digest() != digest_of(sealed):
        raise DamagedError("its digest does not match")
    # The version is checked after the digest, so that a flipped bit is reported as damage.
    if (found := version_of(sealed)) != version:
        raise VersionError(
            f"This run is in format {found}, which this wdcp cannot read. Upgrade wdcp."
        )
    packed = inflate(content[_HEADER_BYTES:], MAX_RECORD_BYTES, zstandard.ZstdDecompressor())
    return unpack_checked(packed, kind)


def unpack_checked(packed: bytes, kind: type[T]) -> T:
    """Decode MessagePack whose declared lengths may be false."""
    # This pass allocates nothing, and checks every declared length before the real one does.
    return unpack(unpack(packed, msgspec.Raw), kind)


def unpack(packed: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Decode MessagePack, such as a field that `unseal` left raw."""
    try:
        return msgspec.msgpack.decode(packed, type=kind)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DamagedError(f"it is malformed ({error})") from error


def unsealed_size(sealed: bytes) -> int:
    """Return the decompressed size that a record declares. Its first 32 bytes are enough."""
    try:
        return zstandard.frame_content_size(sealed[_HEADER_BYTES:])
    except zstandard.ZstdError:
        raise DamagedError("it is cut short, or is not a wdcp record") from None


def inflate(frame: BytesLike, limit: int, decompressor: zstandard.ZstdDecompressor) -> bytes:
    """Decompress one zstd frame, which must declare a size of at most `limit`."""
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limit:
            raise DamagedError(f"a compressed block declares more than {limit:,} bytes")
        return decompressor.decompress(frame)
    except zstandard.ZstdError as error:
        raise DamagedError(f"a compressed block is malformed ({error})") from error
