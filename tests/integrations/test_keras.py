"""Keras on TensorFlow, always in other processes, where torch cannot be imported."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import wdcp
from tests.helpers import ABOUT_SLOWNESS, ROOT, assert_same, catalog, snippets, steps
from wdcp.history import plan

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    home = tmp_path_factory.mktemp("keras")
    environment = os.environ | {"KERAS_HOME": str(home), "KERAS_BACKEND": "tensorflow"}
    environment |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
    command = [sys.executable, "-m", "tests.integrations.keras_jobs"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes) as jobs:

        def run(name, **arguments):
            print(json.dumps({"job": name, **arguments}, default=str), file=jobs.stdin, flush=True)
            answer = json.loads(jobs.stdout.readline())
            assert "traceback" not in answer, answer["traceback"]
            return answer

        yield run
        jobs.stdin.close()
        try:
            jobs.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(jobs.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def unbroken(job):
    """A run without the callback, so that equalling it also shows that saving changes nothing."""
    return cache(lambda **options: job("train", url=None, **options))


def digests(state):
    return [hashlib.sha256(array.tobytes()).hexdigest() for array in state["model"].values()]


def delta_ratio(url):
    held = catalog(url)
    last_but_one = held.timeline[-2]
    return plan.state_bytes(held, last_but_one) / plan.stored_bytes(held, last_but_one)


def test_a_run_that_is_killed_again_and_again_equals_the_unbroken_one(job, unbroken, folder):
    expected, options = unbroken(full=True), {"keep_best": ["val_loss", "min", 1], "window": 1}
    kills = [([0, 3], 1), ([1, "validation"], 5), ([3, 0], 7), (["end"], 10)]
    for at, step in kills:
        assert job("train", url=folder, full=True, at=at, **options)["status"] == -signal.SIGKILL
        assert steps(folder)[-1] == step
    resumed = job("train", url=folder, full=True)

    assert expected["batches"][-1] == [3, 4], "It should have stopped early."
    assert resumed["batches"] == []
    assert resumed["final"] == expected["final"]
    assert digests(wdcp.load(folder, only="model")) == expected["weights"]
    kept = [one.metrics.get("val_loss") for one in catalog(folder).timeline]
    assert min(expected["final"]["history"]["val_loss"]) in kept


def test_a_staged_run_that_is_preempted_equals_the_unbroken_one(job, unbroken, folder):
    options = {"url": folder, "eager": True, "staging": folder.with_name("fast")}
    stopped = job("train", at=[1, 1], number=signal.SIGTERM, **options)
    assert (stopped["status"], steps(folder)[-1]) == (143, 4)

    assert job("train", **options)["final"] == unbroken(eager=True)["final"]
    assert not list(options["staging"].iterdir())


@pytest.mark.parametrize("kind", ["PyDataset", "workers", "tf.data", "unknown length", "endless"])
def test_shuffled_input_goes_on_in_the_same_order(job, unbroken, folder, kind):
    expected = unbroken(kind=kind, eager=True)
    assert job("train", url=folder, kind=kind, eager=True, at=[2, 3])["status"] == -signal.SIGKILL
    resumed = job("train", url=folder, kind=kind, eager=True)

    assert resumed["batches"][0] == [2, 2]
    assert resumed["final"] == expected["final"]


def test_sigterm_saves_the_step_whatever_the_interval(job, unbroken, folder):
    stopped = job("train", url=folder, eager=True, at=[1, 1], number=signal.SIGTERM, every=100)
    assert (stopped["status"], steps(folder)) == (143, [2, 4])
    resumed = job("train", url=folder, eager=True)

    assert resumed["batches"][0] == [1, 3]
    assert resumed["final"] == unbroken(eager=True)["final"]


def test_after_ctrl_c_the_same_process_resumes_and_then_has_nothing_to_do(job, unbroken, folder):
    resumed = job("interrupt", url=folder)
    again = job("train", url=folder, eager=True)

    assert resumed["released"]
    assert resumed["batches"][0] == [1, 3]
    assert resumed["final"] == again["final"] == unbroken(eager=True)["final"]
    assert (again["batches"], again["saves"]) == ([], 0)

    wider = job("train", url=folder, eager=True, width=9)
    assert wider["error"].startswith("MismatchError")
    assert "saved as float32 of shape [3, 8], but is now float32 of shape [3, 9]" in wider["error"]


@pytest.mark.parametrize(
    ("names", "first_batch"),
    [
        (["_enumerate_iterator"], [1, 0]),
        (["callbacks", "_initial_epoch", "_async_train", "global_seed_generator"], [0, 0]),
    ],
)
def test_without_private_names_a_run_warns_and_repeats_the_interrupted_epoch(
    job, folder, names, first_batch
):
    assert job("upgraded", names=names, url=folder, at=[1, 3])["status"] == -signal.SIGKILL
    assert steps(folder)[-1] == 4
    resumed = job("upgraded", names=names, url=folder)
    again = job("upgraded", names=names, url=folder)

    (warning,) = resumed["warnings"]
    assert all(name in warning for name in names)
    assert "a resume is not exact" in warning
    assert (resumed["batches"][0], len(resumed["batches"])) == (first_batch, 10)
    # Four updates before the kill, and nine batches that count after it.
    assert resumed["updates"] == steps(folder)[-1] == 8
    assert resumed["weights"] == again["weights"] == digests(wdcp.load(folder))
    assert again["saves"] == 0


def test_without_the_input_a_run_keeps_its_schedule_and_stops_early(job, unbroken, folder):
    options = {"names": ["_enumerate_iterator"], "url": folder, "full": True}
    assert job("upgraded", at=[2, 0], **options)["status"] == -signal.SIGKILL
    resumed, again = job("upgraded", **options), job("upgraded", **options)
    history, expected = resumed["final"]["history"], unbroken(full=True)["final"]["history"]

    assert len(resumed["warnings"]) == 1
    assert (resumed["batches"][0], resumed["batches"][-1]) == ([2, 0], [3, 4])
    assert history["learning_rate"] == expected["learning_rate"]
    assert again["final"] == resumed["final"]


def test_without_the_names_for_epochs_and_optimizers_a_resume_is_still_exact(job, unbroken, folder):
    names = ["_initial_epoch", "_trainable_variables", "_momentums", "_iterations"]
    assert job("upgraded", names=names, url=folder, at=[1, 3])["status"] == -signal.SIGKILL
    resumed = job("upgraded", names=names, url=folder)
    again = job("upgraded", names=names, url=folder)

    (warning,) = resumed["warnings"]
    assert "numbers the remaining epochs anew" in warning
    assert "_momentums" not in warning
    assert (resumed["batches"][0], steps(folder)[-1]) == ([0, 3], 7)
    assert resumed["final"] == again["final"] == unbroken(eager=True)["final"]


def test_an_unreachable_server_stops_the_job_before_it_trains(job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        failed = job("train", url=f"wdcp://127.0.0.1:{closed.getsockname()[1]}/run", timeout=0.3)

    assert failed["error"].startswith("UnavailableError")
    assert failed["batches"] == []


@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"optimizer": "Adam"}, 2.9),
        ({"optimizer": "AdamW"}, 2.9),
        ({"optimizer": "SGD", "momentum": 0.9}, 2.0),
        ({"optimizer": "Lion"}, 2.2),
        ({"optimizer": "RMSprop"}, 2.0),
    ],
)
def test_steps_are_predicted(job, folder, settings, least):
    done = job("predict", url=folder, **settings)

    assert done["why_not"] is None
    assert delta_ratio(folder) > least
    assert digests(wdcp.load(folder)) == done["weights"]


def test_the_page_and_the_example_run(job, tmp_path):
    example = (ROOT / "examples/keras_train.py").read_text()
    (tmp_path / "page.py").write_text("\n".join([*snippets("docs/keras.md", "python"), example]))

    done = job("script", path=tmp_path / "page.py", folder=tmp_path)
    assert done["status"] == 0
    assert all(map(ABOUT_SLOWNESS.search, done["warnings"])), done["warnings"]
    runs = {run.name: steps(run)[-1] for run in (tmp_path / "runs").iterdir()}
    assert runs == {"keras": 16, "numpy": 20, "keras-example": 64}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_arrays_of_the_short_floats_that_keras_uses_come_back(folder, dtype):
    import ml_dtypes

    saved = {"weights": np.linspace(-3, 3, 12).reshape(3, 4).astype(getattr(ml_dtypes, dtype))}
    with wdcp.Checkpointer(folder, saved) as checkpoints:
        checkpoints.save(1)
    live = np.zeros_like(saved["weights"])
    wdcp.load(folder, into={"weights": live})

    assert_same(wdcp.load(folder), saved)
    assert_same(live, saved["weights"])
