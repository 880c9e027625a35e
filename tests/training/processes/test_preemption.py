"""Signals to a whole job, as Slurm and Kubernetes send them, on good days and during outages."""

import signal

import pytest

from tests.helpers import steps

pytestmark = pytest.mark.slow

TRAINING = """
import torch
loader = torch.utils.data.DataLoader(
    range(999), num_workers=1, multiprocessing_context={method!r}, persistent_workers={early}
)
batches = {batches}
if {early}:
    next(batches)
with wdcp.Checkpointer(url, state) as checkpoints:
    for step in checkpoints.steps(99, every=50, signals=[{number}]):
        next(batches)
        if step == 2:
            input("signal now\\n")
            for _ in range(20):  # These are more than the worker can have loaded ahead.
                next(batches)
"""
BATCHES, PROTECTED = "wdcp.Batches(loader)", "iter(wdcp.protect_workers(loader))"


def preempt(running, number=signal.SIGTERM):
    running.expect("signal now")
    running.signal_group(number)
    running.proceed()


@pytest.mark.parametrize(
    ("on_disk", "batches", "method", "early", "number"),
    [
        ("folder", BATCHES, "fork", False, signal.SIGHUP),
        ("server", BATCHES, "fork", True, signal.SIGTERM),
        ("folder", PROTECTED, "spawn", True, signal.SIGUSR1),
        ("server", PROTECTED, "forkserver", False, signal.SIGTERM),
    ],
    indirect=["on_disk"],
)
def test_loader_workers_outlive_the_signal_and_not_the_job(
    script, on_disk, batches, method, early, number
):
    source = TRAINING.format(batches=batches, method=method, early=early, number=int(number))
    running = script(source, on_disk.url)
    preempt(running, number)

    # This reads the output to its end, which comes only once the workers have gone too.
    assert running.finish() == 128 + number, running.output
    assert running.output.endswith("Step 3 is saved.\n")
    assert steps(on_disk.url) == [3]


def test_a_plain_loader_that_dies_of_the_signal_is_told_the_remedy(script, folder):
    source = TRAINING.format(batches="iter(loader)", method="fork", early=False, number=15)
    running = script(source, folder)
    preempt(running)

    assert running.finish() == 1
    assert "wdcp.protect_workers()" in running.output


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("worker.terminate(); worker.join()", 0), ("os.kill(os.getpid(), 9)", -9)],
)
def test_a_protected_worker_that_is_stuck_still_ends(script, folder, ending, status):
    source = f"""
        import time, types
        loader = types.SimpleNamespace(
            num_workers=1, multiprocessing_context=None, worker_init_fn=None
        )
        context = wdcp.protect_workers(loader).multiprocessing_context
        worker = context.Process(target=time.sleep, args=[70], daemon=True)
        worker.start()
        {ending}
    """
    running = script(source, folder)
    running.process.communicate(timeout=30)  # The worker holds the output open.

    assert running.process.returncode == status


def test_after_a_signal_the_saves_in_an_outage_share_one_timeout(script, on_disk):
    source = """
        from wdcp.training.save import saver

        def unavailable(*_, **__):
            raise wdcp.UnavailableError("The store is down.")

        saver._GRACE_SECONDS = 0
        with wdcp.Checkpointer(url, state, on_error="warn") as checkpoints:
            for step in checkpoints.steps(99):
                if step == 1:
                    checkpoints.wait()
                    checkpoints._run.retrier.timeout = 2
                    checkpoints._run.repository.commit = unavailable
                if step == 2:
                    os.killpg(os.getpid(), signal.SIGTERM)
    """
    running = script(source, on_disk.url)

    assert running.finish() == 1
    assert "Step 3 was not saved: the repository was still failing 2 s after" in running.output
    assert steps(on_disk.url) == [1]


def test_a_step_that_outlasts_the_timeout_is_still_saved(script, on_disk):
    source = """
        with wdcp.Checkpointer(url, state, on_error="warn") as checkpoints:
            for step in checkpoints.steps(99):
                input("signal now\\n")
                checkpoints._loop.preemption.received_at -= 1000
    """
    running = script(source, on_disk.url)
    preempt(running)

    assert running.finish() == 128 + signal.SIGTERM
    assert steps(on_disk.url) == [1]


def test_a_forked_child_s_signal_is_not_taken_for_the_job_s(script, folder):
    source = """
        from wdcp.training.loop.preemption import Preemption
        preemption = Preemption([signal.SIGTERM])
        preemption.install(pollable=True)
        if not os.fork():
            signal.raise_signal(signal.SIGTERM)
        print(os.waitstatus_to_exitcode(os.wait()[1]), preemption.poll())
    """
    running = script(source, folder)

    assert (running.finish(), running.output) == (0, "-15 0\n")


def test_a_program_that_a_protected_worker_starts_can_be_terminated(script, folder):
    source = """
        import subprocess, torch

        def start_and_end(_):
            child = subprocess.Popen(["sleep", "30"])
            child.terminate()
            return child.wait(), started

        def start(_):
            global started
            started = "and the user's worker_init_fn ran"

        loader = torch.utils.data.DataLoader(
            range(1), num_workers=1, collate_fn=start_and_end, worker_init_fn=start
        )
        print(*next(wdcp.Batches(loader)))
    """
    running = script(source, folder)

    assert (running.finish(), running.output) == (0, "-15 and the user's worker_init_fn ran\n")
