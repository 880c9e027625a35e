"""A script that never calls `close()`."""

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, steps

pytestmark = pytest.mark.slow

# The last save is held back until the interpreter is on its way out.
UNCLOSED = """
import threading, time
from wdcp.training.save.writer import Writer

checkpoints = wdcp.Checkpointer(url, state)
checkpoints.save(1).result()
write = Writer.write

def late(*arguments):
    while not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    time.sleep(0.2)
    return write(*arguments)

Writer.write = late
state["weights"] += 1
checkpoints.save(2)
"""


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1)])
def test_the_last_save_is_finished_however_the_script_ends(script, on_disk, ending, status):
    running = script(UNCLOSED + ending, on_disk.url)

    assert running.finish() == status
    assert steps(on_disk.url) == [1, 2], running.output
    assert_same(wdcp.load(on_disk.url), {"weights": np.arange(1 << 20, dtype=np.float32) + 1})


@pytest.mark.parametrize(("ending", "on_error"), [("pass", "warn"), ("1 / 0", "raise")])
def test_a_last_save_that_fails_at_exit_is_reported(script, on_disk, ending, on_error):
    source = f"""
        checkpoints = wdcp.Checkpointer(url, state, on_error={on_error!r})
        checkpoints.resume()
        checkpoints._run.retrier.timeout = 0.5
        os.makedirs({on_disk.files!r})
        os.symlink("nowhere", {on_disk.files!r} + "/parts")
        checkpoints.save(1)
        {ending}
    """
    running = script(source, on_disk.url)
    running.finish()

    assert "The last save failed: Step 1 was not saved" in running.output
    assert steps(on_disk.url) == []
