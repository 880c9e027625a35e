"""The host memory that holds a snapshot of torch's tensors, and copying tensors into it."""

import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdcp.format.dtypes import ITEM_BYTES, Words, word_type
from wdcp.format.part import Piece
from wdcp.training.adapters.base import Buffer, Copier, Source
from wdcp.training.adapters.numpy.arrays import empty_words

DTYPES = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
# torch cannot copy every dtype, and may round some on the way. It can copy integers.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_COPIED_AS = {
    dtype: _INTEGERS[dtype.itemsize]
    for dtype in DTYPES.values()
    if dtype.itemsize < 4 and dtype not in (torch.bfloat16, torch.float16)
}
# Smaller buffers waste little in torch's allocator, and a process can have only so many mappings.
_MIN_MAPPED_BYTES = 1 << 20
# The flag of `cudaHostRegister` that pins memory for all devices.
_PORTABLE = 1


def from_words(piece: Piece, words: Words) -> Tensor:
    if not words.size:
        return torch.empty(piece.held_shape, dtype=DTYPES[piece.dtype], device="cpu")
    return torch.from_numpy(words.view(np.uint8)).view(DTYPES[piece.dtype]).view(piece.held_shape)


def allocate(source: Source) -> Buffer:
    piece = source.piece
    if source.value.is_cuda and piece.nbytes:
        words = pinned_bytes(piece.nbytes, source.value.device).view(word_type(piece.dtype))
    else:
        words = empty_words(piece)
    return Buffer(words, from_words(piece, words), source.adapter)


def pinned_bytes(size: int, device: torch.device) -> Words:
    """Allocate page-locked memory, to which a GPU can copy without blocking the host.

    torch's allocator rounds each size up to a power of two, which can nearly double a snapshot,
    and it keeps what is freed. So a large buffer is mapped at its exact size and then pinned.
    """
    with torch.cuda.device(device):
        if size >= _MIN_MAPPED_BYTES:
            # The mapping is shared, so that forking a loader's workers does not copy its pages.
            pages = mmap.mmap(-1, size)
            array = np.frombuffer(pages, np.uint8)
            if not int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, size, _PORTABLE)):
                weakref.finalize(array, _unpin, array.ctypes.data, device, pages).atexit = False
                return array
            # CUDA reports the failure again at the next kernel, which must not be the script's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """Undo `cudaHostRegister`, on any thread. Holding `pages` keeps them mapped until then."""
    if torch.cuda.is_initialized():  # It is not in a forked child, which must not call CUDA.
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


def copy_bits(target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    if integers := _COPIED_AS.get(source.dtype):
        target, source = target.view(integers), source.resolve_neg().view(integers)
    target.copy_(source, non_blocking)


def copier(deferred: Sequence[Tensor] = ()) -> Copier:
    # These events mark the present point in each device's stream.
    devices = {tensor.device for tensor in deferred if tensor.is_cuda}
    return _copying(
        {device: torch.cuda.current_stream(device).record_event() for device in devices}
    )


@contextmanager
def _copying(events: dict[torch.device, Any]) -> Iterator[Callable[[Tensor, Buffer], None]]:
    """Copy on a side stream for each device that has an event, and else on the current stream."""
    devices = set()

    def copy_out(tensor: Tensor, buffer: Buffer) -> None:
        if tensor.is_cuda:
            devices.add(tensor.device)
        copy_bits(buffer.native, tensor, tensor.is_cuda)

    with ExitStack() as stack:
        for device, event in events.items():
            # The save thread starts on device 0. Leaving the stream would switch back to that
            # device, and so open a context there for every rank.
            torch.cuda.set_device(device)
            side = torch.cuda.Stream(device)
            side.wait_event(event)
            stack.enter_context(torch.cuda.stream(side))
        try:
            # Inference mode may write to buffers that were made under any mode.
            with torch.inference_mode():
                yield copy_out
        finally:
            for device in devices:
                torch.cuda.current_stream(device).synchronize()
