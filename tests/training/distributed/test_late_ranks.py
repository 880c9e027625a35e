"""Telling a late rank, a failing store and a dead rank apart."""

import ctypes
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import wdcp
from tests.helpers import steps
from tests.training.distributed.launch import assert_passed, fork_ranks
from wdcp.repository import retry
from wdcp.repository.progress import Progress
from wdcp.training.loop import watchdog
from wdcp.training.save import saver
from wdcp.training.save.writer import Writer

pytestmark = pytest.mark.slow


def be_late(_, url):
    write = Writer.write

    def late(*arguments):
        time.sleep(0.5 * dist.get_rank())
        return write(*arguments)

    with (
        wdcp.Checkpointer(f"{url}-late", {"own": torch.ones(9)}, on_error="warn") as checkpoints,
        mock.patch.object(Writer, "write", late),
        mock.patch.object(retry, "_WORRYING_SECONDS", 0.1),
        # Only the wait for the other rank is to be judged by that short limit.
        mock.patch.object(
            retry.Retrier, "call", lambda _, call, **__: call(retry.Attempt(0, Progress()))
        ),
    ):
        for step in 1, 2, 3:
            checkpoints.save(step)
    assert steps(f"{url}-late") == [1, 2, 3]


def meet_an_outage_on_the_leader(_, url):
    over = threading.Event()
    with wdcp.Checkpointer(url, {"own": torch.ones(9)}, on_error="warn") as checkpoints:
        checkpoints.save(1).result()
        repository = checkpoints._run.repository
        commit = repository.commit
        repository.commit = lambda *given, **options: over.wait() and commit(*given, **options)
        stalled = checkpoints.save(2)
        with mock.patch.object(saver, "_SILENCE_SECONDS", 0.2):
            assert checkpoints.save(3).exception(0)
        dist.barrier()
        over.set()
        assert stalled.result() == 2
        checkpoints.save(4)
    assert steps(url) == [1, 2, 4]


def take_a_long_last_step(_, url):
    with (
        mock.patch.object(watchdog, "_BEAT_SECONDS", 0.1),
        wdcp.Checkpointer(f"{url}-long", {"own": torch.ones(9)}) as checkpoints,
    ):
        checkpoints.start_loop()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(2 * dist.get_rank())
        with pytest.raises(SystemExit):
            checkpoints.step_done()
    assert steps(f"{url}-long") == [1]


def test_ranks_skip_saves_together_in_an_outage_and_never_for_a_slow_rank(tmp_path, on_disk):
    functions = [be_late, meet_an_outage_on_the_leader, take_a_long_last_step]
    output, _ = fork_ranks(2, tmp_path, functions, url=on_disk.url)

    for function in functions:
        assert_passed(2, tmp_path, function, output)
    assert "Other ranks have not caught up" in output


def survive_a_rank(_, url):
    """Rank 2 dies. Rank 0 then waits for its save, and rank 1 is stuck in native code."""
    watchdog._BEAT_SECONDS = 0.2
    with wdcp.Checkpointer(url, {"own": torch.ones(9)}) as checkpoints:
        checkpoints.start_loop()
        checkpoints.step_done()
        checkpoints.wait()
        if dist.get_rank() == 1:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)  # If it does hang, it must not outlive the test.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
            lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
            libc.pthread_mutex_init(lock, None)
            libc.pthread_mutex_lock(lock)
            libc.pthread_mutex_lock(lock)
        if dist.get_rank() == 2:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(wdcp.UnavailableError, match="Rank 2 has died"):
            [checkpoints.step_done(), checkpoints.step_done()]
        print("rank 0 was told", flush=True)
        os._exit(0)


def test_after_sigterm_the_survivors_of_a_dead_rank_do_not_wait_for_it(tmp_path, on_disk):
    output, _ = fork_ranks(3, tmp_path, [survive_a_rank], url=on_disk.url)

    assert "rank 0 was told" in output, output
    assert "Stopping for SIGTERM without a last save, because rank 2 has died" in output
    assert steps(on_disk.url) == [1]
