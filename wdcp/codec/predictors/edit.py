"""The predictor for bytes that have moved: zstd, with the chunk's old bytes as its dictionary."""

import zstandard

from wdcp.codec.predictors.base import Predictor
from wdcp.errors import DamagedError
from wdcp.format.dtypes import Words
from wdcp.format.records import inflate

_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_DFAST, window_log=20, hash_log=17, chain_log=16, min_match=6
)


def _dictionary(old: Words) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(old.tobytes(), dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _encode(old: Words, new: Words) -> bytes:
    compressor = zstandard.ZstdCompressor(
        dict_data=_dictionary(old), compression_params=_PARAMETERS
    )
    return compressor.compress(new.data)


def _decode(state: Words, frame: memoryview) -> None:
    new = inflate(frame, state.size, zstandard.ZstdDecompressor(dict_data=_dictionary(state)))
    if len(new) != state.size:
        raise DamagedError("a chunk has the wrong length")
    state.data[:] = new


EDIT = Predictor("edit", _encode, _decode, ("uint8",), streams=0)
