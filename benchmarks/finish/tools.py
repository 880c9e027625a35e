"""Each way of checkpointing to a bucket, behind one interface."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import wdcp
from benchmarks.compare.savers import State, state_dicts


class Intervals(NamedTuple):
    """The steps between saves, and between uploads for a tool that is told when to upload."""

    save: int
    upload: int | None = None


class Tool:
    """Saves `state` to `url`. `local` is a folder in memory, which is lost with the machine."""

    def __init__(self, state: State, url: str, local: Path, intervals: Intervals) -> None:
        self.state, self.url, self.intervals = state, url, intervals

    @classmethod
    @contextmanager
    def machine(cls) -> Iterator[Path]:
        """Provide what outlives a trainer's process but not its machine, and yield `local`."""
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder)

    def restore(self) -> int:
        """Load the newest checkpoint and return its step, or 0 if there is none."""
        raise NotImplementedError

    def save(self, step: int) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        """Return once the last save is in the bucket."""

    def load(self, saved: State) -> int:
        """Load what `contents` returned, and return its step."""
        for name, one in self.state.items():
            one.load_state_dict(saved[name])
        return int(saved["step"])

    def contents(self, step: int) -> State:
        return state_dicts(self.state) | {"step": step}


def upload(contents: State, url: str) -> None:
    """Replace the object at `url`, which S3 does atomically."""
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    fsspec.filesystem("s3").pipe_file(url, buffer.getvalue())


def download(url: str) -> State:
    """Return what `upload` stored, or nothing."""
    try:
        return dict(torch.load(io.BytesIO(fsspec.filesystem("s3").cat_file(url))))
    except FileNotFoundError:
        return {}


class TorchSave(Tool):
    def restore(self) -> int:
        saved = download(self.url)
        return self.load(saved) if saved else 0

    def save(self, step: int) -> None:
        upload(self.contents(step), self.url)


class AsyncSave(Tool):
    _pending: Any = None

    def restore(self) -> int:
        bucket = fsspec.filesystem("s3")
        # DCP writes this file last.
        complete = [Path(one) for one in bucket.find(self.url) if one.endswith("/.metadata")]
        if not complete:
            return 0
        step = max(int(one.parent.name) for one in complete)
        self._create_optimizer_state()
        saved = self.contents(step)
        # Fetching whole files spares DCP its many small reads over the link.
        with tempfile.TemporaryDirectory() as folder:
            names = ".metadata", "__0_0.distcp"
            for path, data in bucket.cat([f"{self.url}/{step}/{name}" for name in names]).items():
                Path(folder, Path(path).name).write_bytes(data)
            dcp.load(saved, checkpoint_id=folder, no_dist=True)
        return self.load(saved)

    def _create_optimizer_state(self) -> None:
        """Step the optimizer, because DCP loads only into tensors that exist."""
        for weight in self.state["model"].parameters():
            weight.grad = torch.zeros_like(weight)
        self.state["optimizer"].step()

    def save(self, step: int) -> None:
        self.wait()
        writer = FsspecWriter(f"{self.url}/{step}", sync_files=False)
        self._pending = dcp.async_save(self.contents(step), storage_writer=writer, no_dist=True)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()


class Wdcp(Tool):
    def __init__(self, state: State, url: str, local: Path, intervals: Intervals) -> None:
        super().__init__(state, url, local, intervals)
        self._checkpoints = wdcp.Checkpointer(url, state, **self.options(local))

    def options(self, local: Path) -> dict[str, Any]:
        # A delta across several steps is nearly as large as a base, so it only slows a restore.
        return {"max_replay": 0} if self.intervals.save > 1 else {}

    def restore(self) -> int:
        return self._checkpoints.resume()

    def save(self, step: int) -> None:
        self._checkpoints.save(step)

    def wait(self) -> None:
        self._checkpoints.wait()


class StagedWdcp(Wdcp):
    def options(self, local: Path) -> dict[str, Any]:
        return {"staging": local}
