import pytest

from tests.helpers import steps

pytestmark = pytest.mark.slow

LOADER = """
import torch
from wdcp.repository.grpc import client as remote

# Each upload stays open halfway until the next epoch's workers have forked and delivered.
delivered, halfway = threading.Semaphore(0), threading.Semaphore(0)
requests = remote._upload_requests

def held(*arguments):
    for number, request in enumerate(requests(*arguments)):
        yield request
        if number == 1:
            halfway.release()
            delivered.acquire()

remote._upload_requests = held
loader = torch.utils.data.DataLoader(
    range(8), batch_size=2, num_workers=2, multiprocessing_context="fork"
)
with wdcp.Checkpointer(url, state) as checkpoints:
    for epoch in range(1, 9):
        state["weights"] += 1
        checkpoints.save(epoch)
        halfway.acquire()
        batches = iter(loader)
        first = next(batches)
        delivered.release()
        assert torch.cat([first, *batches]).tolist() == list(range(8))
        assert sum(map(len, loader)) == 8  # These fork at no particular moment of the save.
assert np.array_equal(wdcp.load(url)["weights"], state["weights"])
"""


@pytest.mark.parametrize("imports", ["threading", "threading, grpc"])
def test_loader_workers_fork_every_epoch_while_uploads_run(script, own_server, imports):
    running = script(f"import {imports}{LOADER}", own_server.url("run"))

    assert running.finish(within=80) == 0, running.output
    assert "Trying again" not in running.output
    assert steps(own_server.url("run")) == list(range(1, 9))


def test_a_forked_child_neither_uses_nor_waits_for_its_parents_checkpointer(script, folder):
    source = """
        import threading
        from wdcp.training.save.writer import Writer

        write, forked = Writer.write, threading.Event()
        Writer.write = lambda *arguments: forked.wait() and write(*arguments)
        with wdcp.Checkpointer(url, state) as checkpoints:
            checkpoints.save(1)
            if not os.fork():
                signal.alarm(50)  # If it does hang, it must not outlive the test.
                try:
                    checkpoints.save(2)
                except wdcp.UsageError as error:
                    sys.exit(str(error))
            print("child exited with", os.waitstatus_to_exitcode(os.wait()[1]))
            forked.set()
    """
    running = script(source, folder)

    assert running.finish() == 0
    assert "made before a fork" in running.output
    assert "child exited with 1" in running.output
    assert steps(folder) == [1]
