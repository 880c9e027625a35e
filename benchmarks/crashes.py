"""Kill trainers and servers at random moments, and check after each kill that nothing is lost.

Half of the runs stage their saves. Some of their kills also lose the staging folder, put an old
copy of it back, or are followed by a rollback.

python -m benchmarks.crashes --kills 200 --seed 1
"""

import argparse
import hashlib
import itertools
import logging
import multiprocessing
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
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
from wdcp.staging import forwarder

# Small, so that bases, deltas and deletions all happen between two kills.
WINDOW, MAX_REPLAY, KEEP_OLDER = 4, 3, 2
KILLS_PER_RUN = 10
HANG_SECONDS = 120
# A trainer waits for the store at every so many steps, so that kills land in waits too.
WAIT_EVERY = 13
# What follows the first kills of a run with staging. After later kills it is drawn by chance.
MISHAPS = ("copy", "loss", "stale", "rollback")
MOST_LOST = "steps lost to one kill, at most, if the run's folders were left alone"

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


def train(url: str, staging: Path | None, seed: int, pipe: Connection) -> None:
    """Save every step until told to stop, and report each the moment that it is committed."""

    def report(saved: Future[int]) -> None:
        if not saved.exception():
            pipe.send(("saved", (saved.result(), checkpoints.durable_step or 0)))

    logging.getLogger("wdcp").setLevel(logging.ERROR)
    # A life is short, and the store should still get a few commits in it.
    forwarder.INTERVAL_SECONDS = 0.15
    training = new_training(seed)
    options: dict[str, Any] = {"window": WINDOW, "max_replay": MAX_REPLAY, "keep_older": KEEP_OLDER}
    with wdcp.Checkpointer(url, training.state, staging=staging, **options) as checkpoints:
        pipe.send(("resuming", None))
        step = first = checkpoints.resume()
        pipe.send(("resumed", step))
        while not pipe.poll():
            training.step()
            pipe.send(("trained", step := step + 1))
            try:
                checkpoints.save(step).add_done_callback(report)
                if step % WAIT_EVERY == 0:
                    checkpoints.wait()
            except wdcp.ConflictError:
                # A server may still have been committing the last save of the trainer before. Or
                # it may have lost its folder, and with it the step that this trainer resumed from.
                if not url.startswith("wdcp://") or (checkpoints.durable_step or 0) > first:
                    raise
                step, first = checkpoints.resume(), -1
                pipe.send(("resumed", step))
    pipe.send(("ended", (step, fingerprint(training.state))))


@dataclass
class Progress:
    """How far a run has come by its trainers' reports, and so where the next may resume."""

    trained: int = 0
    staged: int = 0
    durable: int = 0
    # Since the last resume: whether the staged steps were lost on purpose, and any rollback.
    is_harmed: bool = False
    rolled_back_to: int | None = None
    most_lost: int = 0

    def note(self, kind: str, value: Any) -> None:
        if kind == "trained":
            self.trained = value
        elif kind == "saved":
            self.staged, self.durable = value[0], max(self.durable, value[1])
        elif kind == "resumed":
            self._note_resume(value)

    def _note_resume(self, step: int) -> None:
        saved = self.durable if self.is_harmed else self.staged
        require(step >= saved, f"Step {saved} was saved, but the run resumed from {step}.")
        require(self.rolled_back_to in (None, step), f"A rollback was ignored, for step {step}.")
        if not self.is_harmed:
            self.most_lost = max(self.most_lost, self.trained - step)
        self.trained = self.staged = step
        self.is_harmed, self.rolled_back_to = False, None


class Trainer:
    def __init__(self, url: str, staging: Path | None, progress: Progress) -> None:
        self._progress, (self._pipe, theirs) = progress, PROCESSES.Pipe()
        # Once there is something to resume, nothing may depend on how the trainer starts.
        arguments = url, staging, int(progress.durable > 0), theirs
        self.process = PROCESSES.Process(target=train, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.await_report("resuming")

    def await_report(self, wanted: str) -> Any:
        while True:
            require(self._pipe.poll(HANG_SECONDS), "The trainer hangs.")
            try:
                kind, value = self._pipe.recv()
            except EOFError:
                raise CheckFailed("The trainer failed.") from None
            self._progress.note(kind, value)
            if kind == wanted:
                return value

    def read_reports(self) -> None:
        """Take in all that it has reported so far, whether it is alive or dead."""
        with suppress(EOFError, ConnectionResetError):
            while self._pipe.poll():
                self._progress.note(*self._pipe.recv())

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
    """One run, which is killed again and again and then allowed to finish.

    `staging` is the folder in which its trainer or its server stages saves, if either does.
    """

    def __init__(
        self,
        folder: Path,
        server: Server | None,
        staging: Path | None,
        unbroken: Unbroken,
        counts: Counter[str],
    ) -> None:
        self._folder, self._server, self._staging = folder, server, staging
        self._unbroken, self._counts = unbroken, counts
        self._url = server.url(folder.name) if server else str(folder)
        self._progress, self._left_behind = Progress(), set[str]()
        self._first_mishaps = iter(MISHAPS)
        self._trainer = self._start_trainer()

    def kill(self, chance: random.Random) -> None:
        mishap = None
        if self._staging:
            mishap = next(self._first_mishaps, chance.choice([*MISHAPS, None, None, None, None]))
        # Only a folder whose owner is dead is copied or replaced.
        hits_server = mishap in ("copy", "loss", "stale") or chance.random() < 0.5
        server = self._server if hits_server else None
        while mishap in ("copy", "rollback") and not self._progress.durable:
            self._trainer.await_report("saved")
        # With no save to wait for, the kill lands in the resume or the first save.
        for _ in range(saves := chance.randrange(6)):
            self._trainer.await_report("saved")
        time.sleep(chance.uniform(0, 0.04 if saves else 0.3))
        if chance.random() < 0.3:
            self._stop_inside_a_save((server or self._trainer).process.pid)
        (server or self._trainer).kill()

        where = "through a server" if self._server else "on a folder"
        who = "a server" if server else f"a trainer {where}"
        self._counts[f"kills of {who}{', with staging' if self._staging else ''}"] += 1
        self._counts["kills that left a half-done save"] += bool(half_done := self._half_done())
        self._left_behind |= half_done
        self._check()
        if mishap == "rollback":
            self._roll_back(chance.random())
        elif mishap and self._staging:
            self._meddle(self._staging, mishap)
        if server:
            server.start()
        if not self._trainer.process.is_alive():
            require(self._trainer.process.exitcode == -signal.SIGKILL, "The trainer failed.")
            self._trainer = self._start_trainer()

    def finish(self) -> None:
        self._trainer.read_reports()
        for _ in range(2):
            self._trainer.await_report("saved")
        step, ended_as = self._trainer.finish()
        require(ended_as == self._unbroken.at(step), f"The run ended differently, at step {step}.")
        self._progress.durable, deadline = step, time.monotonic() + HANG_SECONDS
        while self._staged_runs():  # A server may remove it just after the trainer has ended.
            require(time.monotonic() < deadline, "The staging folder was left behind.")
            time.sleep(0.05)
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
        self._counts[MOST_LOST] = max(self._counts[MOST_LOST], self._progress.most_lost)

    def _start_trainer(self) -> Trainer:
        return Trainer(self._url, None if self._server else self._staging, self._progress)

    def _staged_runs(self) -> list[Path]:
        """List this run's folder under the staging folder, if it has one now."""
        return [*self._staging.glob(f"{self._folder.name}-*")] if self._staging else []

    def _roll_back(self, how_far: float) -> None:
        self._end_trainer()
        progress, timeline = self._progress, self._catalog().timeline
        step = timeline[int(how_far * len(timeline))].step
        with suppress(wdcp.MissingStepError):  # A server may have moved the window on.
            wdcp.rollback(self._folder, step)
            progress.durable = progress.rolled_back_to = step
            progress.is_harmed = True
            self._counts["kills followed by a rollback"] += 1

    def _meddle(self, staging: Path, mishap: str) -> None:
        """Lose the staged run, copy it, or replace it by the last copy."""
        copy = staging.with_name(f"copy-of-{self._folder.name}")
        if mishap == "loss":
            self._lose_staged_run()
            self._counts["kills that also lost the staging folder"] += 1
        elif mishap == "copy":
            shutil.rmtree(copy, ignore_errors=True)
            for staged in self._staged_runs():
                shutil.copytree(staged, copy / staged.name)
        elif copy.exists():
            self._end_trainer()
            self._lose_staged_run()
            shutil.copytree(copy, staging, dirs_exist_ok=True)
            self._counts["kills after which a stale staging folder came back"] += 1

    def _end_trainer(self) -> None:
        self._trainer.kill()
        self._trainer.read_reports()

    def _lose_staged_run(self) -> None:
        for staged in self._staged_runs():
            shutil.rmtree(staged)
        self._progress.is_harmed = True

    def _check(self) -> None:
        self._trainer.read_reports()
        progress = self._progress
        # The staging folder is read first, since steps move from there to the store.
        staged = [one.step for run in self._staged_runs() for one in _catalog_of(run).timeline]
        listed = [one.step for one in self._catalog().timeline]
        newest = max(listed, default=0)
        # A store that trails may skip steps.
        is_whole = self._staging or listed[-WINDOW:] == list(range(1, newest + 1)[-WINDOW:])
        require(
            newest >= progress.durable and is_whole,
            f"Step {progress.durable} was durable, but the run holds {listed}.",
        )
        require(
            progress.is_harmed or max([newest, *staged]) >= progress.staged,
            f"Step {progress.staged} was staged, but the folder holds {staged}.",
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
        return _catalog_of(self._folder)

    def _half_done(self) -> set[str]:
        """The files, finished or not, of a save that has not committed. Only this kill's count."""
        found = set[str]()
        for run in (self._folder, *self._staged_runs()):
            files = {path.name for path in run.glob("parts/*")} - self._left_behind
            catalog = _catalog_of(run)
            found |= {
                file
                for file in files
                if (part := names.parse_part(names.finished_name(file)))
                and may_commit(part[0], catalog)
            }
        return found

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


def _catalog_of(folder: Path) -> Catalog:
    """Return a run's catalog, or an empty one for a staged run that is being removed."""
    with suppress(wdcp.DamagedError), Run.open(folder) as run:
        return run.head().catalog
    return Catalog()


def campaign(kills: int, seed: int, root: Path) -> Counter[str]:
    PROCESSES.set_forkserver_preload(PRELOADED)
    chance, unbroken, counts = random.Random(seed), Unbroken(), Counter[str]()
    store, trainers, servers = root / "store", root / "trainer-staging", root / "server-staging"
    with Server(store) as plain, Server(store, "--staging", str(servers)) as staging:
        setups = [(None, None), (plain, None), (None, trainers), (staging, servers)]
        per_run = max(min(KILLS_PER_RUN, kills // len(setups)), 1)
        for first, setup in zip(range(0, kills, per_run), itertools.cycle(setups)):
            victim = Victim(store / f"run-{first // per_run}", *setup, unbroken, counts)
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
