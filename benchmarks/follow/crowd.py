"""The time of saves, and the server's memory, while processes follow the run."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import wdcp
from benchmarks.compare.jobs import Job
from benchmarks.memory import memory
from benchmarks.servers import Server


class Crowd(NamedTuple):
    followers: int
    # One of them is stopped by SIGSTOP, just as it is about to be sent a step.
    frozen: bool = False
    # Followers on other machines would not decode on the trainer's cores.
    decode: bool = True


class Outcome(NamedTuple):
    # These two have an entry for each save.
    seconds: list[float]
    server_bytes: list[int]
    # For each follower that was not frozen, how many of those saves it got.
    followed: list[int]


def measure(server: Server, job: Job, crowds: Sequence[Crowd], saves: int) -> Iterator[Outcome]:
    """Train and save one run, with each crowd following it in turn."""
    url, step = server.url("crowd"), 0
    with wdcp.Checkpointer(url, job.state) as checkpoints:

        def train_and_save() -> float:
            nonlocal step
            job.step()
            started, step = time.perf_counter(), step + 1
            checkpoints.save(step).result()
            return time.perf_counter() - started

        train_and_save()
        for crowd in crowds:
            with ExitStack() as stack:
                live = [_start(url, crowd.decode, stack) for _ in range(crowd.followers)]
                for process in live:
                    _steps_until(process, step)
                train_and_save()
                if crowd.frozen:
                    live.pop().send_signal(signal.SIGSTOP)
                first, seconds, held = step + 1, [], []
                for _ in range(saves):
                    seconds.append(train_and_save())
                    held.append(memory(process=server.process.pid))
                got = [sum(one >= first for one in _steps_until(each, step)) for each in live]
            yield Outcome(seconds, held, got)


def _start(url: str, decode: bool, stack: ExitStack) -> "subprocess.Popen[bytes]":
    work = "decode" if decode else "receive"
    command = [sys.executable, "-m", "benchmarks.follow.follower", url, work]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    return process


def _steps_until(follower: "subprocess.Popen[bytes]", last: int) -> list[int]:
    """Wait for a follower to reach a step, and return those that it has newly printed."""
    steps = []
    for line in follower.stdout or ():
        steps.append(int(line))
        if steps[-1] == last:
            return steps
    raise RuntimeError("A follower has ended early.")
