"""Ctrl-C ends every wait. Left alone, each of these would last five minutes."""

import signal
import threading
import time

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, steps
from wdcp.repository import retry
from wdcp.repository.store_backed import StoreBackedRepository

pytestmark = pytest.mark.slow

PREAMBLE = """
import threading
from wdcp.repository import retry

def freeze():
    input("freeze now\\n")
    retry._WORRYING_SECONDS = 0.3

def freeze_while_decoding():
    from wdcp.reader import decoder

    fetch, lock, frozen = decoder.fetch, threading.Lock(), []

    def fetching(*arguments):
        with lock:
            if not frozen:
                frozen.append(freeze())
        return fetch(*arguments)

    decoder.fetch = fetching

def resumed():
    checkpoints = wdcp.Checkpointer(url, state)
    checkpoints.resume()
    freeze()
    return checkpoints
"""
WAITS = {
    "resume": "freeze(); wdcp.Checkpointer(url, state).resume()",
    "resume-halfway": "freeze_while_decoding(); wdcp.Checkpointer(url, state).resume()",
    "save": "with resumed() as checkpoints: checkpoints.save(2); checkpoints.save(3)",
    "wait": "checkpoints = resumed(); checkpoints.save(2); checkpoints.wait()",
    "close": "with resumed() as checkpoints: checkpoints.save(2)",
    "end-of-steps": "with resumed() as checkpoints: list(checkpoints.steps(2))",
    "load": "freeze(); wdcp.load(url)",
    "load-halfway": "freeze_while_decoding(); wdcp.load(url)",
    "exit": "resumed().save(2)",
    "command": "from wdcp import cli; sys.argv[1:] = 'verify', url, '--timeout=300'\n"
    "freeze_while_decoding(); cli.main()",
}


def save_one(url):
    state = {"weights": np.arange(1 << 20, dtype=np.float32)}
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)
    return state


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_for_a_frozen_server(script, own_server, wait):
    save_one(own_server.url("run"))
    running = script(PREAMBLE + WAITS[wait], own_server.url("run"))
    running.expect("freeze now")
    with own_server.frozen():
        running.proceed()
        running.expect("is not answering")
        running.process.send_signal(signal.SIGINT)
        status = running.finish(within=25)

    if wait == "exit":  # By then, Python has settled on its exit status.
        assert "the last save may not have been stored" in running.output
    else:
        assert status in (-signal.SIGINT, 128 + signal.SIGINT), running.output
    assert steps(own_server.url("run")) == [1]


def test_ctrl_c_at_any_point_of_a_wait_lets_the_save_end(script, folder):
    source = """
        import random, threading
        from wdcp.repository.retry import Retrier
        from wdcp.training.save import saver
        from wdcp.training.stats import StatsRecorder

        def interrupt(*_):
            stored.set()
            raise KeyboardInterrupt

        random.seed(0)
        signal.signal(signal.SIGALRM, interrupt)
        saver._POLL_SECONDS = 1e-5
        for _ in range(400):
            saving = saver.AsyncSaver(Retrier(url, 5), StatsRecorder())
            stored = threading.Event()
            saving._start(1, stored.wait)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0005, 0.002))
                saving.flush()
            except KeyboardInterrupt:
                saving.flush()
    """

    assert script(source, folder).finish() == 0


def test_ctrl_c_in_the_loop_lets_a_healthy_save_finish(script, folder):
    save_one(folder)
    source = """
        with wdcp.Checkpointer(url, {}) as checkpoints:
            checkpoints.resume(skip="weights")
            checkpoints.save(2).result()
            checkpoints.save(3)
            signal.raise_signal(signal.SIGINT)
    """

    assert script(source, folder).finish() == -signal.SIGINT
    assert steps(folder) == [1, 2, 3]


def test_a_checkpointer_still_works_after_ctrl_c_in_resume(folder, monkeypatch):
    saved, state = save_one(folder), {"weights": np.zeros(1 << 20, np.float32)}
    read = StoreBackedRepository.read

    def interrupted(*_):
        raise KeyboardInterrupt

    def slow(*arguments):
        time.sleep(2 * retry._POLL_SECONDS)  # Long enough for a cancellation to be noticed.
        return read(*arguments)

    with wdcp.Checkpointer(folder, state) as checkpoints:
        monkeypatch.setattr(StoreBackedRepository, "read", interrupted)
        with pytest.raises(KeyboardInterrupt):
            checkpoints.resume()
        monkeypatch.setattr(StoreBackedRepository, "read", slow)
        assert checkpoints.resume() == 1
    assert_same(state, saved)


def test_a_save_interrupted_as_its_thread_starts_does_not_run_unseen(folder, monkeypatch):
    state, start, orphans = save_one(folder), threading.Thread.start, []

    def interrupted(thread):
        start(thread)
        if thread.name == "wdcp-save" and not orphans:
            orphans.append(thread)
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume()
        with pytest.raises(KeyboardInterrupt):
            checkpoints.save(2)
        orphans[0].join()
        state["weights"] += 1
        checkpoints.save(3)

    assert steps(folder) == [1, 3]
    assert_same(wdcp.load(folder), state)
