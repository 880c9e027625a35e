"""A `Checkpointer` that is dropped without `close()`, or that runs out of memory."""

import gc
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import wdcp
from tests.helpers import assert_same, steps
from wdcp.training.save.writer import Writer


def test_a_dropped_checkpointer_finishes_its_save_and_frees_everything(on_disk, monkeypatch):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    write, dropped = Writer.write, threading.Event()
    monkeypatch.setattr(Writer, "write", lambda *given: dropped.wait() and write(*given))
    threads = set(threading.enumerate())

    state = {"model": model, "optimizer": optimizer}
    checkpoints = wdcp.Checkpointer(on_disk.url, state, overlap=True)
    checkpoints.start_loop(signals=[])
    checkpoints.step_done()
    owner, buffers = weakref.ref(checkpoints), weakref.ref(checkpoints._saver._pool)
    saver = weakref.ref(checkpoints._saver)
    del checkpoints
    dropped.set()

    assert owner() is None
    while any(one.name.startswith("wdcp") for one in set(threading.enumerate()) - threads):
        time.sleep(0.01)
    gc.collect()
    assert (buffers(), saver()) == (None, None)
    assert steps(on_disk.url) == [1]


def test_a_dropped_checkpointer_logs_its_failure_and_lets_signals_through(script, on_disk):
    source = f"""
        checkpoints = wdcp.Checkpointer(url, state)
        checkpoints.start_loop()
        checkpoints._run.retrier.timeout = 0.5
        os.makedirs({on_disk.files!r})
        os.symlink("nowhere", {on_disk.files!r} + "/parts")
        checkpoints.step_done()
        del checkpoints
        import time
        # A signal that lands on another thread would not wake one long wait.
        for _ in range(2000):
            time.sleep(0.05)
    """
    running = script(source, on_disk.url)
    running.expect("The last save failed: Step 1 was not saved")
    running.signal_group(signal.SIGTERM)

    assert running.finish() == -signal.SIGTERM


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_save_without_memory_says_so_and_a_later_one_works(script, on_disk):
    source = """
        import resource
        with wdcp.Checkpointer(url, state) as checkpoints:
            checkpoints.save(1).result()
            state["weights"] += 1
            state["huge"] = np.broadcast_to(np.float32(0), 1 << 34)
            limits = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (1 << 35, limits[1]))
            try:
                checkpoints.save(2)
            except wdcp.OutOfMemoryError as error:
                print(error)
            del state["huge"]
            checkpoints.save(2)
    """
    running = script(source, on_disk.url)

    assert running.finish() == 0, running.output
    assert "not enough memory to save (Unable to allocate 64" in running.output
    assert steps(on_disk.url) == [1, 2]
    assert_same(wdcp.load(on_disk.url), {"weights": np.arange(1 << 20, dtype=np.float32) + 1})


@pytest.mark.parametrize("stage", ["save.snapshots.copy_now", "save.writer.Writer.write"])
def test_torchs_allocator_failing_in_either_thread_is_explained(on_disk, monkeypatch, stage):
    state = {"weights": torch.arange(99.0)}
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        checkpoints.save(1).result()
        state["weights"] += 1
        with monkeypatch.context() as patch:
            patch.setattr(f"wdcp.training.{stage}", lambda *_: torch.empty(1 << 60))
            with pytest.raises(wdcp.OutOfMemoryError, match="Free some memory"):
                [checkpoints.save(2), checkpoints.wait()]
        checkpoints.save(3)

    assert steps(on_disk.url) == [1, 3]
    assert_same(wdcp.load(on_disk.url), state)
