"""DLRover's Flash Checkpoint, which saves to shared memory and uploads from another process."""

# DLRover has no type annotations, and is installed only for the benchmark.
# mypy: disable-error-code="import-not-found, import-untyped, misc"

import copy
import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlrover.python.common.constants import CheckpointConstant
from dlrover.python.common.multi_process import SOCKET_TMP_DIR
from dlrover.python.common.storage import PosixDiskStorage
from dlrover.python.elastic_agent.torch.ckpt_saver import AsyncCheckpointSaver
from dlrover.trainer.torch.flash_checkpoint.full_ckpt_engine import FullCheckpointEngine

from benchmarks.compare.savers import State
from benchmarks.finish.processes import Pipe, forked
from benchmarks.finish.tools import Intervals, Tool, download, upload

_KEY = CheckpointConstant.MODEL_STATES_NAME


class BucketStorage(PosixDiskStorage):
    """Puts the state in the bucket. DLRover's bookkeeping files stay local, at no cost to it."""

    def write_state_dict(self, state_dict: State, path: str, write_func: object = None) -> None:
        upload(state_dict, path)

    def read_state_dict(self, path: str, read_func: object) -> State:
        return download(path)


def _join_job(local: Path) -> None:
    """Set what `dlrover-run` would. The id names the job's sockets and shared memory."""
    os.environ.update(TORCHELASTIC_RUN_ID=local.name, ROLE_NAME="dlrover-trainer")


def _host_saver(parent: Pipe, local: Path) -> None:
    _join_job(local)
    AsyncCheckpointSaver.start_async_saving_ckpt()
    parent.send("ready")
    signal.pause()


class Flash(Tool):
    def __init__(self, state: State, url: str, local: Path, intervals: Intervals) -> None:
        super().__init__(state, url, local, intervals)
        _join_job(local)
        self._engine = FullCheckpointEngine(str(local), BucketStorage())
        self._tracker = local / CheckpointConstant.TRACER_FILE_NAME
        self._step = self._requested_step = 0

    @classmethod
    @contextmanager
    def machine(cls) -> Iterator[Path]:
        with super().machine() as local:
            try:
                with forked(_host_saver, local) as saver:
                    saver.recv()
                    yield local
            finally:
                shutil.rmtree(Path(SOCKET_TMP_DIR, local.name), ignore_errors=True)
                for segment in local.parent.glob(f"{local.name}_*"):
                    segment.unlink()

    def restore(self) -> int:
        saved = self._engine.load(self.url)
        # Without a copy, the optimizer would go on to train the shared memory itself.
        return self.load(copy.deepcopy(saved)) if saved else 0

    def save(self, step: int) -> None:
        self._step = step
        # DLRover skips saves during an upload, but one that came just before would cancel it.
        if self._is_uploading():
            return
        if self.intervals.upload and step >= self._requested_step + self.intervals.upload:
            self._start_upload()
        else:
            self._engine.save_to_memory(step, {_KEY: self.contents(step)}, {_KEY: self.url})

    def wait(self) -> None:
        while self._is_uploading() or self._requested_step != self._step:
            if not self._is_uploading():
                self._start_upload()
            time.sleep(0.005)

    def _start_upload(self) -> None:
        contents = {_KEY: self.contents(self._step)}
        if self._engine.save_to_storage(self._step, contents, {_KEY: self.url}):
            self._requested_step = self._step

    def _is_uploading(self) -> bool:
        uploaded = self._engine.storage.read(self._tracker)
        return bool(self._requested_step) and uploaded != str(self._requested_step)
