"""Several devices and several processes: kills, other meshes, and what each process stores."""

import os
import pickle
import signal

import jax
import numpy as np
import pytest
from jax._src import xla_bridge

import wdcp
from tests.integrations.jax.jobs import LAYOUT, Job, bits, delta_ratio, launch
from wdcp.reader.parts import reading
from wdcp.repository.client import Run

KILLED, TOTAL = 5, 9
# As under ZeRO, one replicated weight has sharded moments. With two devices in each process, the
# others give a process all of a tensor's blocks, or two blocks of which no other has a copy.
ZERO = LAYOUT | {"last": ("data",)}


def unbroken(job, total=TOTAL):
    for _ in range(total):
        job.step()
    return bits(job.state)


def train_until(number, url, **options):
    """Send the last process a signal after step `KILLED`, while that step is being saved."""
    job = Job((2, 2), moments=ZERO)
    with wdcp.Checkpointer(url, job.state, **options) as checkpoints:
        for step in checkpoints.steps(TOTAL):
            if step == KILLED and jax.process_index() == jax.process_count() - 1:
                os.kill(os.getpid(), number)
            job.step()


def die(url):
    train_until(signal.SIGKILL, url)


def die_staged(url):
    train_until(signal.SIGKILL, url, staging=url.with_name("staging"))


def go_on(url, **options):
    job = Job((2, 2), moments=ZERO)
    shardings = jax.tree.map(lambda one: one.sharding, job.state)
    with wdcp.Checkpointer(url, job.state, **options) as checkpoints:
        assert checkpoints.resume() in (KILLED - 1, KILLED)
        assert jax.tree.map(lambda one: one.sharding, job.state) == shardings
        for _ in checkpoints.steps(TOTAL):
            job.step()
    expected = unbroken(Job((2, 2), moments=ZERO))
    assert bits(job.state) == expected
    return expected


def test_a_killed_run_on_four_devices_ends_like_an_unbroken_one(url):
    assert launch(die_staged, url) == [-signal.SIGKILL]

    expected = go_on(url, staging=url.with_name("staging"))
    assert bits(wdcp.load(url)) == expected


def test_a_run_saved_on_four_devices_resumes_on_two(url):
    saved = Job((2, 2), moments=ZERO).train(url, 4)
    url.with_name("expected").write_bytes(pickle.dumps(bits(saved.state)))

    assert launch(resume_on_two_devices, url, devices=2) == [0]
    assert [one.kind for one in wdcp.checkpoints(url)] == ["base"] + 5 * ["delta"]


def test_an_abstract_state_is_sharded_over_the_current_mesh(url):
    saved = Job().train(url, 1).state["params"]["second"]
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        rows = jax.eval_shape(lambda: jax.numpy.zeros(saved.shape, out_sharding=jax.P("rows")))
        state = wdcp.load(url, only="params.second", into={"params": {"second": rows}})

    assert bits(state["params"]["second"]) == bits(saved)
    assert state["params"]["second"].addressable_shards[3].data.shape == (64, 256)


def resume_on_two_devices(url):
    assert jax.device_count() == 2
    job = Job((2, 1)).train(url, 4)
    assert bits(job.state) == pickle.loads(url.with_name("expected").read_bytes())
    assert [one.data.shape for one in job.state["params"]["second"].addressable_shards] == [
        (128, 256)
    ] * 2
    job.train(url, 6)


def go_on_and_be_preempted(url):
    expected = go_on(url)
    if jax.process_index() == 0:
        url.with_name("expected").write_bytes(pickle.dumps(expected))
    job = Job((2, 2), moments=ZERO)
    with (
        wdcp.Checkpointer(url.with_name("local"), job.state, group="local") as alone,
        pytest.raises(wdcp.UnstorableError, match="sharded over ranks that are not saving"),
    ):
        alone.save(0)
    train_until(signal.SIGTERM, url.with_name("preempted"))


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """A run that two processes were killed in and then finished, and its unbroken twin's bits."""
    url = tmp_path_factory.mktemp("two") / "run"
    assert launch(die, url, processes=2, devices=2)[1] == -signal.SIGKILL
    assert launch(go_on_and_be_preempted, url, processes=2, devices=2) == [143, 143]
    return url, pickle.loads(url.with_name("expected").read_bytes())


def test_a_killed_run_on_two_processes_ends_like_an_unbroken_one(two_processes):
    url, expected = two_processes

    assert bits(wdcp.load(url)) == bits(wdcp.load(url, rank=1)) == expected
    assert [one.kind for one in wdcp.checkpoints(url)] == ["base"] + (TOTAL - 1) * ["delta"]
    assert delta_ratio(url) > 3


def test_a_signal_to_one_process_stops_both_at_a_saved_step(two_processes):
    last = wdcp.checkpoints(two_processes[0].with_name("preempted"))[-1]

    assert last.ranks == 2
    assert last.step in (KILLED + 1, KILLED + 2)


def test_each_shard_is_stored_once_by_a_process_that_holds_it(two_processes):
    with (
        Run.open(two_processes[0]) as run,
        reading(run, lambda head: head.catalog.timeline) as read,
    ):
        indexes = [read.open(part).bundle_of for part in read.checkpoints[-1].parts]
    parts = [{one for one in index if not one.name.startswith("wdcp.")} for index in indexes]
    times = {piece.name: np.zeros(piece.shape) for piece in parts[0] | parts[1] if piece.shape}
    for piece in (piece for part in parts for piece in part if piece.shape):
        sides = zip(piece.box.offset, piece.box.shape, strict=True)
        times[piece.name][*(slice(at, at + side) for at, side in sides)] += 1

    assert len(times) == 13
    assert all((counts == 1).all() for counts in times.values())
    blocks = [{one.box.offset for one in part if one.name == "params.second"} for part in parts]
    assert blocks == [{(0, 0), (0, 128)}, {(128, 0), (128, 128)}]


def test_a_run_of_two_processes_resumes_in_one_on_another_mesh(two_processes, caplog):
    url, expected = two_processes
    job = Job((1, 4)).train(url, TOTAL)

    assert bits(job.state) == expected
    assert job.state["params"]["second"].addressable_shards[0].data.shape == (256, 64)
    assert "saved at a world size of 2, and is resumed at 1" in caplog.text
    caplog.clear()


def save_without_using_jax(url):
    for total in (1, 2):
        with wdcp.Checkpointer(url, state := {"arrays": [np.zeros(3)]}) as checkpoints:
            for _ in checkpoints.steps(total):
                state["arrays"][0] += 1
    assert state["arrays"][0].tolist() == [2, 2, 2]
    assert not xla_bridge.backends_are_initialized()


def test_a_job_that_has_only_imported_jax_does_not_start_it(url):
    """Starting it would take most of a GPU's memory."""
    assert launch(save_without_using_jax, url) == [0]
