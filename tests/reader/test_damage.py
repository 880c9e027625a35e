"""Stored files that are corrupted, truncated or deleted."""

import shutil

import pytest

import wdcp
from tests.helpers import assert_same, catalog, files, replays, steps, verified
from tests.repository.runs import Trainer, assert_restores, resumed, state_at, train
from wdcp.repository.stores import open_store

STEPS = range(4, 10)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x55
    path.write_bytes(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def corruptions(size):
    for at in {*range(0, size, size // 4), *range(size - 250, size, 99), size - 1}:
        if at >= 0:
            yield f"flip byte {at}", lambda path, at=at: flip(path, at)
    for left in (0, size // 2, size - 1):
        yield f"cut to {left}", lambda path, left=left: cut(path, left)
    yield "delete", lambda path: path.unlink()


def part_of(folder, step):
    (checkpoint,) = (ckpt for ckpt in catalog(folder).timeline if ckpt.step == step)
    return folder / "parts" / checkpoint.parts[0]


def commit(folder, number):
    return folder / f"commits/{number:012}.commit"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, range(1, 10), window=6, max_replay=2, keep_older=0)
    assert replays(folder) == {4: 0, 5: 1, 6: 2, 7: 0, 8: 1, 9: 2}
    # The frozen tensor lies in the part of step 1, which is itself long gone.
    assert len(catalog(folder).parts) == 7
    return folder


@pytest.fixture
def run(original, folder):
    return shutil.copytree(original, folder)


def old_part(folder):
    return folder / "parts" / next(iter(catalog(folder).parts))


def restorable(folder):
    """Return the steps that load correctly. Every other step must raise a wdcp error."""
    good = []
    for step in STEPS:
        try:
            assert_restores(folder, step)
        except (wdcp.DamagedError, wdcp.MissingStepError):
            continue
        good.append(step)
    return good


def resumable(folder, scratch):
    """Return the steps that can be rolled back to and resumed, which also reads random states."""
    shutil.rmtree(scratch, ignore_errors=True)
    shutil.copytree(folder, scratch)
    good, step = [], STEPS[-1]
    while step in STEPS:
        wdcp.rollback(scratch, step)
        try:
            good.insert(0, resumed(scratch)[0])
        except wdcp.DamagedError:
            break
        step = good[0] - 1
    return good


@pytest.mark.slow
@pytest.mark.parametrize("which", range(7))
def test_verify_names_a_damaged_part_and_exactly_the_steps_that_it_costs(run, tmp_path, which):
    name = f"parts/{list(catalog(run).parts)[which]}"
    content, outcomes = (run / name).read_bytes(), set()
    for label, corrupt in corruptions(len(content)):
        corrupt(run / name)
        report, good = verified(run), resumable(run, tmp_path / "scratch")

        assert list(report.damaged) == [name], label
        assert [ckpt.step for ckpt in report.damaged[name].costs] == sorted({*STEPS} - {*good}), (
            label
        )
        assert report.newest_good_step == max(good, default=None), label
        assert set(restorable(run)) >= set(good), label
        outcomes.add(tuple(good))
        (run / name).write_bytes(content)
    # The worst that each part can cost: all, or its own step and the deltas on top.
    lost = [STEPS, (4, 5, 6), (5, 6), (6,), (7, 8, 9), (8, 9), (9,)][which]
    assert min(outcomes, key=len) == tuple(step for step in STEPS if step not in lost)


@pytest.mark.slow
@pytest.mark.parametrize("number", [7, 8, 9])
def test_a_damaged_commit_costs_at_most_its_own_step(run, number):
    path, newest = commit(run, number), 8 if number == 9 else 9
    content = path.read_bytes()
    for label, corrupt in corruptions(len(content)):
        corrupt(path)
        report = verified(run)

        named = {name for name in report.damaged if name.startswith("commits/")}
        assert named == (set() if label == "delete" else {f"commits/{path.name}"}), label
        assert report.newest_good_step == resumed(run)[0] == newest, label
        assert restorable(run) == list(range(4, newest + 1)), label
        path.write_bytes(content)


def test_damage_to_the_marker_costs_nothing(run):
    for _, corrupt in corruptions(8):
        (run / "wdcp-run").write_bytes(b"a marker")
        corrupt(run / "wdcp-run")
        assert resumed(run) == (9, 0)
    train(run, [10])
    assert (run / "wdcp-run").exists()


def test_verify_names_each_of_several_damaged_files(run):
    hit = [part_of(run, 4), part_of(run, 5), part_of(run, 9), commit(run, 8)]
    for path in hit:
        flip(path, 20)
    report = verified(run)
    assert {run / name for name in report.damaged} == set(hit)
    assert [ckpt.step for ckpt in report.intact] == [7, 8]


@pytest.mark.parametrize("folder_hit", ["parts", "commits"])
def test_resume_falls_back_with_a_warning_and_training_goes_on(anywhere, caplog, folder_hit):
    train(anywhere.url, [1, 2, 3], window=3, max_replay=2, keep_older=0)
    newest = {"parts": catalog(anywhere.url).timeline[-1].parts[0], "commits": f"{3:012}.commit"}
    store, path = open_store(anywhere.files), f"{folder_hit}/{newest[folder_hit]}"
    half = store.read(path, [(0, store.size(path) // 2)])
    store.delete(path)
    store.create(path, half)
    for step in (None, 3):
        with pytest.raises(wdcp.DamagedError, match=path):
            wdcp.load(anywhere.url, step)

    with Trainer(anywhere.url) as trainer:
        assert trainer.resume() == 2
        assert_same(trainer.state, state_at(2))
        assert f"{path} is damaged" in caplog.text
        trainer.store(3, 4, 5, version=1)
    assert steps(anywhere.url) == [3, 4, 5]
    assert_restores(anywhere.url, 3, 4, 5, version=1)
    assert not verified(anywhere.url).damaged


def test_loading_warns_of_a_damaged_commit_which_may_have_replaced_the_step(folder, caplog):
    with Trainer(folder) as trainer:
        trainer.store(1)
        trainer.store(1, version=1)
    flip(commit(folder, 2), 20)
    assert_restores(folder, 1, version=0)
    assert f"{commit(folder, 2).name} is damaged" in caplog.text


def test_with_no_intact_checkpoint_resume_fails_and_touches_nothing(run):
    old_part(run).unlink()
    before = files(run)
    with Trainer(run) as trainer:
        with pytest.raises(wdcp.DamagedError, match="No checkpoint"):
            trainer.resume()
        assert_same(trainer.state, state_at(0))
    assert files(run) == before


@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: cut(path, 0)])
def test_a_run_that_has_lost_its_commits_is_not_a_new_run(run, corrupt):
    for path in (run / "commits").iterdir():
        corrupt(path)
    before = files(run)
    with Trainer(run) as trainer:
        for attempt in (trainer.resume, lambda: trainer.store(1), lambda: verified(run)):
            with pytest.raises(wdcp.DamagedError, match="start afresh"):
                attempt()
    assert files(run) == before


@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: flip(path, 100)])
def test_a_rotten_part_that_bases_point_into_is_stored_afresh(folder, caplog, corrupt):
    with Trainer(folder, window=1, max_replay=1, keep_older=0) as trainer:
        trainer.store(1, 2, 3, 4)
        corrupt(rotten := old_part(folder))
        with pytest.raises(wdcp.DamagedError, match=rotten.name):
            wdcp.load(folder)
        trainer.store(5)

    assert f"{rotten.name} is damaged" in caplog.text
    assert resumed(folder) == (5, 0)
    assert not rotten.exists()


def test_a_live_trainer_saves_on_past_damage_to_its_newest_commit(folder):
    with Trainer(folder) as trainer:
        trainer.store(1, 2, 3)
        flip(commit(folder, 3), 20)
        trainer.store(4, 5)
    assert steps(folder) == [1, 2, 4, 5]
    assert_restores(folder, 1, 2, 4, 5)
