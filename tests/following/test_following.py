"""What `follow` yields, and when it waits, ends or fails."""

import shutil
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import wdcp
from tests.following.helpers import Trainer, cast, in_background, until, warned_while_waiting
from tests.helpers import assert_same, no_warnings, saved_form, tiny
from tests.s3_server import free_ports
from tests.server import guarded
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.repository.store_backed import StoreBackedRepository


def test_every_step_is_followed_through_bases_to_the_end(anywhere):
    followed, kinds = wdcp.follow(anywhere.url, only="model", dtype=torch.bfloat16), []
    with Trainer(anywhere.url, max_replay=2, window=2) as trainer, no_warnings():
        for _ in range(5):
            trainer.advance()
            trainer.check(item := next(followed), dtype=torch.bfloat16)
            assert item[0] == wdcp.checkpoints(anywhere.url)[-1]
            kinds.append(item[0].kind)
        waiting = in_background(followed)
        trainer.finish()

    assert waiting.result(60) is None
    assert kinds == ["base", "delta", "delta", "base", "delta"]


@pytest.mark.parametrize("recipe", ["ema", "masters", "frozen"])
def test_the_whole_state_is_followed_as_its_bundles_are_regrouped(on_disk, recipe):
    followed = wdcp.follow(on_disk.url)
    with Trainer(on_disk.url, tiny(recipe), max_replay=4) as trainer:
        trainer.save()  # The optimizer has no state yet.
        for _ in range(7):
            record, state = next(followed)
            assert_same(state, trainer.saved[record.step])
            trainer.advance()


@pytest.mark.parametrize("leaving", ["average", "optimizer"])
def test_followers_at_any_distance_get_through_bundles_that_merge_and_split(folder, leaving):
    run = tiny("ema")
    extra = {"average": run.state["average"], "optimizer": run.optimizer}
    followers = {
        (only, lag): wdcp.follow(folder, only=only) for only in ("model", "extra") for lag in (1, 2)
    }
    with wdcp.Checkpointer(folder, {"model": run.model, "extra": extra}) as checkpoints:
        for step in range(1, 10):
            run.step()
            extra[leaving] = None if step in (5, 6) else run.state[leaving]
            checkpoints.save(step).result()
            saved = {"model": run.model.state_dict(), "extra": saved_form(extra)}
            for (only, lag), followed in followers.items():
                if (step - 1) % lag == 0:
                    assert_same(in_background(followed).result(60)[1], {only: saved[only]})


def test_a_follower_that_is_behind_skips_to_the_newest(on_disk):
    followed = wdcp.follow(on_disk.url, only="model")
    with Trainer(on_disk.url, max_replay=4, window=1, keep_older=0) as trainer:
        # It starts within a chain, then skips within it, and then past a base.
        for steps in (2, 2, 4):
            trainer.advance(steps)
            trainer.check(next(followed))


def test_a_finished_run_gives_its_last_step(on_disk):
    with Trainer(on_disk.url) as trainer:
        trainer.advance(2)
        trainer.finish()

    (item,) = wdcp.follow(on_disk.url, only="model", dtype="fp16")
    trainer.check(item, dtype=torch.float16)


def test_a_rollback_is_seen_and_so_is_a_step_that_is_saved_anew(on_disk):
    followed = wdcp.follow(on_disk.url, only="model")
    with Trainer(on_disk.url) as first:
        first.advance(4)
    first.check(next(followed))

    wdcp.rollback(on_disk.url, 2)
    first.check(next(followed), step=2)
    with Trainer(on_disk.url) as second:
        torch.manual_seed(1)
        second.advance()
    second.check(next(followed), step=3)

    wdcp.rollback(on_disk.url, 2)
    with Trainer(on_disk.url) as third:
        torch.manual_seed(2)
        third.advance()
    third.check(next(followed), step=3)


def test_a_pin_is_no_news(on_disk):
    followed = wdcp.follow(on_disk.url, only="model")
    with Trainer(on_disk.url) as trainer:
        trainer.advance()
        next(followed)
        wdcp.pin(on_disk.url, 1)
        trainer.finish()

    assert not list(followed)


def test_a_run_that_is_made_again_with_the_same_ids_is_seen(on_disk):
    followed, ids = wdcp.follow(on_disk.url, only="model"), set()
    for seed in (1, 2):
        shutil.rmtree(on_disk.files, ignore_errors=True)
        with Trainer(on_disk.url, tiny(seed=seed)) as trainer:
            trainer.advance(2)
        trainer.check(item := next(followed))
        ids.add(item[0].id)

    assert len(ids) == 1


def test_a_run_that_has_not_begun_or_was_deleted_is_waited_for(on_disk, caplog):
    followed = wdcp.follow(on_disk.url, only="model")
    for seed in (1, 2):
        shutil.rmtree(on_disk.files, ignore_errors=True)
        caplog.clear()
        with (
            warned_while_waiting(followed, caplog, "has no checkpoint yet") as waiting,
            Trainer(on_disk.url, tiny(seed=seed)) as trainer,
        ):
            trainer.advance()
        trainer.check(waiting.result(60))
        assert caplog.text.count("has no checkpoint yet") == 1


def test_approximate_steps_are_followed_as_they_are_restored(on_disk):
    followed = wdcp.follow(on_disk.url, only="model", dtype="bf16")
    with Trainer(on_disk.url, tolerance=0.25, max_replay=3) as trainer:
        for _ in range(6):
            trainer.advance()
            record, state = next(followed)
            stored = wdcp.load(on_disk.url, only="model")["model"]
            assert_same(state["model"], cast(stored, torch.bfloat16))

    assert (record.exact, record.tolerance) == (False, 0.25)


def test_a_staged_run_is_followed_as_it_reaches_the_store(on_disk, tmp_path):
    followed = wdcp.follow(on_disk.url, only="model")
    with Trainer(on_disk.url, tiny("frozen"), staging=tmp_path / "fast", max_replay=3) as trainer:
        for steps in (1, 2, 5, 1):
            trainer.advance(steps)
            trainer.checkpoints.wait()
            trainer.check(next(followed))


def test_patterns_select_within_entries_and_only_floats_are_cast(on_disk):
    state = {
        "net": {"a": np.arange(2 * CHUNK_ELEMENTS + 5.0), "b": torch.ones(2), "n": torch.arange(3)},
        "none": torch.ones(0, 3),
        "other": torch.ones(4),
        "epoch": 0,
    }
    state["net"]["tied"] = state["net"]["b"]
    followed = wdcp.follow(on_disk.url, only=["epoch", "net.[ant]*", "none"], dtype="bfloat16")
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        for step in (1, 2):
            state["net"]["a"][CHUNK_ELEMENTS + 1 :] *= 1.5
            state["epoch"] = step
            checkpoints.save(step).result()
            net = {
                "a": torch.tensor(state["net"]["a"]).bfloat16().view(torch.int16).numpy(),
                "n": torch.arange(3),
                "tied": torch.ones(2).bfloat16(),
            }
            net["a"] = net["a"].view(ml_dtypes.bfloat16)
            expected = {"epoch": step, "net": net, "none": torch.ones(0, 3).bfloat16()}
            assert_same(next(followed)[1], expected)


def test_a_cast_that_overflows_is_warned_of_once(folder, caplog):
    state, followed = {"w": torch.tensor([1e6, 1.0])}, wdcp.follow(folder, dtype=np.float16)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in (1, 2):
            state["w"] += 1
            checkpoints.save(step).result()
            assert_same(next(followed)[1]["w"], state["w"].half())

    assert caplog.text.count("'w' are too large for float16") == 1


def test_changing_a_yielded_state_does_not_change_later_ones(on_disk):
    followed = wdcp.follow(on_disk.url, only="model")
    with Trainer(on_disk.url, tiny("frozen")) as trainer:
        for _ in range(2):
            trainer.advance()
            trainer.check(item := next(followed))
            for weight in item[1]["model"].values():
                weight.zero_()


def test_a_follower_needs_no_write_access(folder, monkeypatch):
    with Trainer(folder) as trainer:
        trainer.advance()
        # A file where the leases' folder belongs refuses writes even to root.
        (folder / "leases").touch()
        followed = wdcp.follow(folder, only="model")
        trainer.check(next(followed))
        (folder / "leases").unlink()
        monkeypatch.setattr(StoreBackedRepository, "lease", lambda *_: pytest.fail("A lease."))
        trainer.advance()
        trainer.check(next(followed))


def test_leaving_the_loop_ends_the_threads_and_leaves_no_lease(on_disk):
    with Trainer(on_disk.url) as trainer:
        trainer.advance(2)
    before = set(threading.enumerate())

    for _ in wdcp.follow(on_disk.url, only="model"):
        assert set(threading.enumerate()) - before
        break

    until(lambda: set(threading.enumerate()) <= before)
    assert not [*Path(on_disk.files).glob("leases/*")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be float32"),
        ({"only": []}, "Nothing is selected"),
        ({"into": {}}, "Nothing is selected"),
        ({"only": [3]}, "dotted names"),
        ({"into": torch.nn.Linear(1, 1)}, "must be a dict"),
        ({"rank": -1}, "rank must be"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(folder, options, message):
    with pytest.raises(wdcp.UsageError, match=message):
        wdcp.follow(folder, **options)


def test_what_the_run_lacks_is_an_error(on_disk):
    with Trainer(on_disk.url) as trainer:
        trainer.advance()

    with pytest.raises(wdcp.MismatchError, match=r"no entry 'modle'.*holds 'model', 'optimizer'"):
        next(wdcp.follow(on_disk.url, only=["model", "modle"]))
    with pytest.raises(wdcp.UsageError, match="no rank 1"):
        next(wdcp.follow(on_disk.url, rank=1))


def test_a_folder_of_other_things_is_an_error(tmp_path):
    (tmp_path / "notes.txt").touch()

    with pytest.raises(wdcp.NotARunError, match="holds other things"):
        next(wdcp.follow(tmp_path))


def test_a_server_that_never_answers_is_an_error_after_the_timeout():
    with pytest.raises(wdcp.UnavailableError):
        next(wdcp.follow(f"wdcp://127.0.0.1:{free_ports(1)[0]}/run", timeout=0.2))


@pytest.mark.slow
def test_a_token_must_be_good_and_need_only_read(tmp_path, monkeypatch):
    with guarded.running(tmp_path) as server:
        server.log_in(monkeypatch, "wrong")
        with pytest.raises(wdcp.AccessError):
            next(wdcp.follow(server.url("run")))

        with Trainer(f"{server.store}/run") as trainer:
            server.log_in(monkeypatch, server.token("evaluator", "run"))
            followed = wdcp.follow(server.url("run"), only="model")
            for _ in range(2):
                trainer.advance()
                trainer.check(next(followed))
            followed.close()
