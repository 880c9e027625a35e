"""Each way of checkpointing, behind one interface. All of them sync to disk."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zstandard

import wdcp

State = dict[str, Any]


def state_dicts(state: State) -> State:
    return {
        name: one.state_dict() if hasattr(one, "state_dict") else one for name, one in state.items()
    }


def flat_tensors(state: State) -> dict[str, torch.Tensor]:
    """Every tensor by its path, and a tied one only once."""

    def walk(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(value, torch.Tensor):
            yield path, value.detach()
        elif isinstance(value, dict):
            for key, child in value.items():
                yield from walk(child, f"{path}.{key}")

    return dict(
        {one.data_ptr(): (path, one) for path, one in walk(state_dicts(state), "")}.values()
    )


class Saver:
    """Keeps only its newest checkpoint, at `path`. `tidy` deletes the one before."""

    def __init__(self, state: State, path: Path) -> None:
        self.state, self.path = state, path

    def save(self, step: int) -> None:
        self.write(self.path.with_name(f"{self.path.name}.{step}"))

    def write(self, path: Path) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        """Return once the last save is on disk."""

    def tidy(self) -> None:
        self.wait()
        for path in sorted(self.path.parent.glob(f"{self.path.name}.*"), key=os.path.getmtime):
            shutil.rmtree(self.path, ignore_errors=True)
            path.replace(self.path)

    def close(self) -> None:
        self.tidy()

    def size(self) -> int:
        return sum(one.stat().st_size for one in (self.path, *self.path.glob("*")) if one.is_file())


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class PlainCopy(Saver):
    """Not a checkpoint: the least that any background saver must do."""

    def __init__(self, state: State, path: Path) -> None:
        super().__init__(state, path)
        self._copies = {name: one.clone() for name, one in flat_tensors(state).items()}

    def save(self, step: int) -> None:
        for name, tensor in flat_tensors(self.state).items():
            self._copies[name].copy_(tensor)


class TorchSave(Saver):
    def write(self, path: Path) -> None:
        torch.save(state_dicts(self.state), path)
        _sync(path)


class Safetensors(Saver):
    def write(self, path: Path) -> None:
        safetensors.torch.save_file(flat_tensors(self.state), path)
        _sync(path)


class Dcp(Saver):
    def write(self, path: Path) -> None:
        dcp.save(state_dicts(self.state), storage_writer=dcp.FileSystemWriter(path), no_dist=True)


class AsyncDcp(Saver):
    _pending: Any = None

    def write(self, path: Path) -> None:
        self.wait()
        writer = dcp.FileSystemWriter(path)
        self._pending = dcp.async_save(state_dicts(self.state), storage_writer=writer, no_dist=True)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()
        self._pending = None


class XorZstd(Saver):
    """Each tensor XORed with its last saved value, through zstd at level 1, in the foreground."""

    def __init__(self, state: State, path: Path) -> None:
        super().__init__(state, path)
        self._last: dict[str, Any] = {}

    def write(self, path: Path) -> None:
        compressor = zstandard.ZstdCompressor(1)
        with path.open("wb") as file:
            for name, tensor in flat_tensors(self.state).items():
                now = tensor.reshape(-1).view(torch.uint8).numpy()
                if name not in self._last:
                    self._last[name] = np.zeros_like(now)
                last = self._last[name]
                frame = compressor.compress(np.bitwise_xor(last, now, out=last))
                file.write(len(frame).to_bytes(8) + frame)
                last[:] = now
        _sync(path)


def apply_xor(path: str) -> None:
    """Decode one file of `XorZstd`. A restore does this once for each delta in its chain."""
    with open(path, "rb") as file:
        while size := int.from_bytes(file.read(8)):
            change = np.frombuffer(zstandard.decompress(file.read(size)), np.uint8)
            np.bitwise_xor(change, change)


class Wdcp(Saver):
    def __init__(self, state: State, path: Path, url: str | None = None, **options: Any) -> None:
        super().__init__(state, path)
        self.url = url or str(path)
        self.checkpoints = wdcp.Checkpointer(self.url, state, keep_older=0, **options)

    def save(self, step: int) -> None:
        self.checkpoints.save(step)

    def wait(self) -> None:
        self.checkpoints.wait()

    def close(self) -> None:
        self.checkpoints.close()


def kinds(server_url: str, **options: Any) -> dict[str, Callable[[State, Path], Saver]]:
    """Return the savers that are compared, by name. `options` go to each Checkpointer."""
    return {
        "wdcp": partial(Wdcp, **options),
        "wdcp, overlap": partial(Wdcp, overlap=True, **options),
        "wdcp, server": partial(Wdcp, url=server_url, **options),
        "plain copy": PlainCopy,
        "dcp.async_save": AsyncDcp,
        "dcp.save": Dcp,
        "torch.save": TorchSave,
        "safetensors": Safetensors,
        "XOR + zstd": XorZstd,
    }
