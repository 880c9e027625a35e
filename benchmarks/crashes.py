"""Kill trainers and servers at random moments, and check after each kill that nothing is lost.

python -m benchmarks.crashes --kills 200 --seed 1
"""

import argparse
import hashlib
import logging
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

import wdcp
from benchmarks.servers import Server
from benchmarks.workloads import Training
from wdcp.format import names
from wdcp.format.catalog import Catalog
from wdcp.history.changes import may_commit
from wdcp.history.garbage import COMMITS_KEPT
from wdcp.repository.client import Run

# Small, so that bases, deltas and deletions all happen between two kills.
WINDOW, MAX_REPLAY, KEEP_OLDER = 4, 3, 2
KILLS_PER_RUN = 10
HANG_SECONDS = 120

# Importing these takes seconds, so every trainer is forked from a process that has done it.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = [
    "benchmarks.workloads",
    "torch._dynamo",
    "numba.np.arraymath",
    "numba.np.linalg",
    "numba.typed.typeddict",
    "numba.typed.typedlist",
    "wdcp.training.checkpointer",
    "wdcp.training.adapters.torch",
]


class CheckFailed(Exception):
    pass


def require(holds: object, problem: str) -> None:
    if not holds:
        raise CheckFailed(problem)


def new_training(seed: int = 0) -> Training:
    torch.set_num_threads(1)
    return Training("amp-clip", width=32, layers=1, batch=2, seed=seed)


def fingerprint(state: Mapping[str, Any]) -> str:
    """Equal for a live state and a loaded one, if all their bits are."""

    def leaves(value: Any) -> Iterator[bytes]:
        value = value.state_dict() if hasattr(value, "state_dict") else value
        if isinstance(value, torch.Tensor):
            yield f"{value.dtype}{value.shape}".encode() + value.numpy().tobytes()
        elif isinstance(value, Mapping):
            for key in sorted(value):
                yield from (repr(key).encode(), *leaves(value[key]))
        else:
            yield repr(value).encode()

    return hashlib.sha256(b"".join(leaves(state))).hexdigest()


class Unbroken:
    """The same training without wdcp, taken as far as it is asked about."""

    def __init__(self) -> None:
        self._training = new_training()
        self._fingerprints = [fingerprint(self._training.state)]

    def at(self, step: int) -> str:
        while len(self._fingerprints) <= step:
            self._training.step()
            self._fingerprints.append(fingerprint(self._training.state))
        return self._fingerprints[step]


def train(url: str, seed: int, pipe: Connection) -> None:
    """Save every step until told to stop, and report each the moment that it is durable."""

    def report(saved: Future[int]) -> None:
        if not saved.exception():
            pipe.send(("durable", saved.result()))

    logging.getLogger("wdcp").setLevel(logging.ERROR)
    training = new_training(seed)
    with wdcp.Checkpointer(
        url, training.state, window=WINDOW, max_replay=MAX_REPLAY, keep_older=KEEP_OLDER
    ) as checkpoints:
        pipe.send(("resuming", None))
        step = first = checkpoints.resume()
        while not pipe.poll():
            training.step()
            step += 1
            try:
                saved = checkpoints.save(step)
            except wdcp.ConflictError:
                # A server may still have been committing the last save of the trainer before.
                if not url.startswith("wdcp://") or (checkpoints.durable_step or 0) != first:
                    raise
                step, first = checkpoints.resume(), -1
                continue
            saved.add_done_callback(report)
    pipe.send(("ended", (step, fingerprint(training.state))))


class Trainer:
    def __init__(self, url: str, seed: int) -> None:
        self._pipe, theirs = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=train, args=(url, seed, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self._durable = 0
        self.await_report("resuming")

    def await_report(self, wanted: str) -> Any:
        while True:
            require(self._pipe.poll(HANG_SECONDS), "The trainer hangs.")
            try:
                kind, value = self._pipe.recv()
            except EOFError:
                raise CheckFailed("The trainer failed.") from None
            if kind == "durable":
                self._durable = value
            if kind == wanted:
                return value

    def durable(self) -> int:
        """The newest step that it has reported, whether it is alive or dead."""
        with suppress(EOFError, ConnectionResetError):
            while self._pipe.poll():
                _, self._durable = self._pipe.recv()
        return self._durable

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        require(self.process.exitcode == -signal.SIGKILL, "The trainer failed.")

    def finish(self) -> Any:
        self._pipe.send("stop")
        ending = self.await_report("ended")
        self.process.join()
        return ending


class Victim:
    """One run, which is killed again and again and then allowed to finish."""

    def __init__(
        self, folder: Path, server: Server | None, unbroken: Unbroken, counts: Counter[str]
    ) -> None:
        self._folder, self._server, self._unbroken, self._counts = folder, server, unbroken, counts
        self._url = server.url(folder.name) if server else str(folder)
        self._durable, self._left_behind = 0, set[str]()
        self._trainer = Trainer(self._url, seed=0)

    def kill(self, chance: random.Random) -> None:
        server = self._server if chance.random() < 0.5 else None
        # With no save to wait for, the kill lands in the resume or the first save.
        for _ in range(saves := chance.randrange(6)):
            self._trainer.await_report("durable")
        time.sleep(chance.uniform(0, 0.04 if saves else 0.3))
        if chance.random() < 0.3:
            self._stop_inside_a_save((server or self._trainer).process.pid)
        (server or self._trainer).kill()

        where = "through a server" if self._server else "on a folder"
        self._counts["kills of a server" if server else f"kills of a trainer {where}"] += 1
        self._counts["kills that left a half-done save"] += bool(half_done := self._half_done())
        self._left_behind |= half_done
        self._check()
        if server:
            server.start()
        else:
            # Once there is something to resume, nothing may depend on how the trainer starts.
            self._trainer = Trainer(self._url, seed=int(self._durable > 0))

    def finish(self) -> None:
        for _ in range(2):
            self._trainer.await_report("durable")
        step, ended_as = self._trainer.finish()
        require(ended_as == self._unbroken.at(step), f"The run ended differently, at step {step}.")
        self._durable = step
        self._expire_leases()
        with Run.open(self._url) as run:
            self._counts["files that gc deleted"] += len(run.sweep())
        self._check()
        catalog = self._catalog()
        commits = range(1, catalog.number + 1)[-COMMITS_KEPT:]
        needed = {names.MARKER, *catalog.parts, *map(names.commit_name, commits)}
        found = {path.name for path in self._folder.rglob("*") if path.is_file()}
        require(found == needed, f"After gc, these are extra or missing: {found ^ needed}")
        self._counts["runs that ended equal to the unbroken one, without garbage"] += 1
        self._counts["steps trained"] += step

    def _check(self) -> None:
        self._durable = max(self._durable, self._trainer.durable())
        listed = [one.step for one in self._catalog().timeline]
        newest = max(listed, default=0)
        window = list(range(1, newest + 1)[-WINDOW:])
        require(
            newest >= self._durable and listed[-WINDOW:] == window,
            f"Step {self._durable} was durable, but the run holds {listed}.",
        )
        for step in listed:
            try:
                restored = fingerprint(wdcp.load(self._folder, step))
            except wdcp.MissingStepError:
                # A server that finishes a dead trainer's commit moves the window under us.
                require(self._catalog().timeline[-1].step > newest, f"Step {step} has vanished.")
                continue
            require(restored == self._unbroken.at(step), f"Step {step} has wrong bits.")
            self._counts["checkpoints restored and compared"] += 1

    def _catalog(self) -> Catalog:
        with Run.open(self._folder) as run:
            return run.head().catalog

    def _half_done(self) -> set[str]:
        """The files, finished or not, of a save that has not committed. Only this kill's count."""
        files, catalog = {path.name for path in self._folder.glob("parts/*")}, self._catalog()
        return {
            file
            for file in files - self._left_behind
            if (part := names.parse_part(names.finished_name(file)))
            and may_commit(part[0], catalog)
        }

    def _stop_inside_a_save(self, pid: int | None) -> None:
        process, deadline = psutil.Process(pid), time.monotonic() + HANG_SECONDS
        while time.monotonic() < deadline:
            process.suspend()
            while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                time.sleep(0.0005)
            if self._half_done():
                return
            process.resume()
            time.sleep(0.002)
        raise CheckFailed("The trainer has stopped saving.")

    def _expire_leases(self) -> None:
        """A reader that is killed holds its files for some minutes, which is too long to wait."""
        for lease in self._folder.glob(f"{names.LEASES}/*"):
            lease.rename(lease.with_name(f"1-{lease.name.partition('-')[2]}"))


def campaign(kills: int, seed: int, root: Path) -> Counter[str]:
    PROCESSES.set_forkserver_preload(PRELOADED)
    chance, unbroken, counts = random.Random(seed), Unbroken(), Counter[str]()
    per_run = max(min(KILLS_PER_RUN, kills // 2), 1)
    with Server(root) as server:
        for number, first in enumerate(range(0, kills, per_run)):
            victim = Victim(
                root / f"run-{number}", server if number % 2 else None, unbroken, counts
            )
            for _ in range(min(per_run, kills - first)):
                victim.kill(chance)
            victim.finish()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="wdcp-crashes-") as root:
        counts = campaign(options.kills, options.seed, Path(root))
    for what, count in sorted(counts.items()):
        print(f"{count:6}  {what}")
    seconds = time.monotonic() - started
    print(f"No durable step lost and no wrong bit in {options.kills} kills ({seconds:.0f} s).")


if __name__ == "__main__":
    main()
