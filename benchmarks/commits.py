"""What a commit costs: `python -m benchmarks.commits`.

It measures a save's CPU time in a folder, with few pins and with many. It also measures a loop
that saves every step to S3, through a slow link. Run this on a quiet machine.
"""

import os
import secrets
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from msgspec import structs

import wdcp
from benchmarks.servers import loopback_bucket
from benchmarks.slow_link import SlowLink
from wdcp.format import names
from wdcp.format.catalog import read_catalog, seal_catalog

_STATE_BYTES = 208_000
_STEP_SECONDS = 0.1
_PINS = (100, 5000)
# A turn is as long as the default chain of a base and its deltas.
_TURN_SAVES, _TURNS = 17, 9
_LOOP_STEPS = 100


class _Job:
    def __init__(self, url: str, storage_options: dict[str, str] | None = None) -> None:
        noise = np.random.default_rng(0)
        self._state = {"weights": noise.standard_normal(_STATE_BYTES // 4, np.float32)}
        self.checkpoints = wdcp.Checkpointer(url, self._state, storage_options=storage_options)
        self._step = self.checkpoints.resume()

    def train(self, steps: int, step_seconds: float = 0.0) -> None:
        """Save after each step, and wait for the last save."""
        for _ in range(steps):
            time.sleep(step_seconds)
            self._state["weights"] *= np.float32(1.0001)
            self._step += 1
            self.checkpoints.save(self._step)
        self.checkpoints.wait()


def _make_pinned_run(run: Path, pins: int) -> None:
    """Save one step, and rewrite its commit as if it were the last of so many milestones.

    Saving them all would take minutes. The other milestones' files are empty, and are never read.
    """
    with wdcp.Checkpointer(run, {"weights": np.zeros(_STATE_BYTES // 4, np.float32)}) as first:
        first.save(pins)
    commit = run / names.COMMITS / names.commit_name(1)
    catalog = read_catalog(commit.read_bytes())
    (saved,), (entry,) = catalog.checkpoints, catalog.parts.values()
    writer, checkpoints, parts = secrets.token_hex(8), [], {}
    for step in range(1, pins):
        part = names.part_name(names.SaveId(0, writer, 2 * step), 0, 0)
        (run / names.PARTS / part).touch()
        size = _STATE_BYTES - secrets.randbelow(1000)
        parts[part] = structs.replace(entry, size=size, digest=secrets.token_bytes(16))
        fields = {"id": step, "step": step, "time": time.time(), "commit_bytes": 35 * step}
        checkpoints.append(structs.replace(saved, parts=(part,), pinned=True, **fields))
    checkpoints.append(structs.replace(saved, id=pins, pinned=True))
    catalog = structs.replace(
        catalog,
        number=pins,
        epoch=pins,
        checkpoints=tuple(checkpoints),
        parts=parts | catalog.parts,
    )
    commit.unlink()
    commit.with_name(names.commit_name(pins)).write_bytes(seal_catalog(catalog))


def _measure_pins() -> None:
    seconds: dict[int, list[float]] = {pins: [] for pins in _PINS}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        jobs = {}
        for pins in _PINS:
            _make_pinned_run(run := Path(folder, str(pins)), pins)
            jobs[pins] = job = _Job(str(run))
            stack.enter_context(job.checkpoints)
            job.train(2 * _TURN_SAVES)
        # The runs take turns, so that a drift in the machine's speed cancels.
        for _ in range(_TURNS):
            for pins, job in jobs.items():
                started = time.process_time()
                job.train(_TURN_SAVES)
                seconds[pins].append((time.process_time() - started) / _TURN_SAVES)
    few, many = (median(seconds[pins]) for pins in _PINS)
    print(
        f"A save's CPU time: {1e3 * few:.1f} ms with {_PINS[0]:,} pins, and {1e3 * many:.1f} ms "
        f"with {_PINS[1]:,} ({many / few:.1f}x)."
    )


def _measure_loop(bucket: str) -> None:
    with SlowLink(os.environ["AWS_ENDPOINT_URL"]) as link:
        options = {"endpoint_url": f"http://{link.address}"}
        job = _Job(f"{bucket}/commits-{secrets.token_hex(4)}", storage_options=options)
        with job.checkpoints:
            job.train(3)
            link.requests.clear()
            started = time.monotonic()
            job.train(_LOOP_STEPS, _STEP_SECONDS)
            slowdown = (time.monotonic() - started) / (_LOOP_STEPS * _STEP_SECONDS)
    print(
        f"Saving every step slows a {_STEP_SECONDS} s loop {slowdown:.2f} times, with "
        f"{link.requests.total() / _LOOP_STEPS:.1f} requests a save: {dict(link.requests)}."
    )


def main() -> None:
    _measure_pins()
    with loopback_bucket() as bucket:
        _measure_loop(bucket)


if __name__ == "__main__":
    main()
