"""A tensor that moves to another bundle is still coded against its old value."""

from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import wdcp
from tests.helpers import (
    assert_same,
    catalog,
    cli,
    replays,
    saved_form,
    tiny,
    verified,
    warnings_in,
)
from tests.repository.fuzzer import packed
from tests.repository.runs import BareWriter
from wdcp.codec import chunks, encoder
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.codec.snapshot import Arrays
from wdcp.codec.workers import Workers
from wdcp.reader import decoder
from wdcp.reader.checkpoint import opened
from wdcp.reader.decoded_state import DecodedState
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection
from wdcp.repository.url import open_repository
from wdcp.training.save import snapshots


def stored_recipes(url, step):
    """Return the names of the predictors that a step stored for each bundle of a large tensor."""
    with Run.open(url) as run, opened(run, Selection(step)) as found:
        index = found.reader.open(found.checkpoint.parts[0]).index
    return {
        tuple(piece.name for piece in bundle.pieces): [
            term.predictor for term in index.recipes[bundle.chunks[0].recipe]
        ]
        for bundle in index.bundles
        if bundle.pieces[0].elements > 1000 and bundle.chunks[0]
    }


def recipe_of(url, step, name):
    return next(recipe for names, recipe in stored_recipes(url, step).items() if name in names)


def assert_all_restore(place, expected):
    for step, state in expected.items():
        assert_same(wdcp.load(place.url, step), state)
        assert_same(wdcp.load(place.files, step), state)
    assert not verified(place.url).damaged


def train(url, run, steps, before_step=lambda _: None, **options):
    """Save after each step, but for step 0. Return what was saved."""
    expected = {}
    with wdcp.Checkpointer(url, run.state, **options) as checkpoints:
        for step in steps:
            before_step(step)
            if step:
                run.step()
            expected[step] = saved_form(run.state)
            checkpoints.save(step).result()
    return expected


def test_an_average_that_joins_its_weight_is_predicted_at_once(on_disk):
    expected = train(on_disk.url, tiny("ema"), range(1, 5))

    step, average = recipe_of(on_disk.url, 3, "average.module.head.weight")
    assert step.startswith("regrouped-adam")
    assert average == "regrouped-average"
    assert recipe_of(on_disk.url, 4, "average.module.head.weight")[1] == "average"
    assert replays(on_disk.url) == {1: 0, 2: 1, 3: 2, 4: 3}
    assert_all_restore(on_disk, expected)


def test_only_the_moments_are_stored_whole_when_they_first_appear(on_disk):
    expected = train(on_disk.url, tiny(), range(3))

    weight, *moments = recipe_of(on_disk.url, 1, "model.head.weight")
    assert (weight, moments) == ("regrouped-difference", ["whole", "whole"])
    assert_all_restore(on_disk, expected)


def test_a_layer_that_is_unfrozen_is_coded_against_its_frozen_value(on_disk):
    run = tiny()
    layer = run.model.tokens
    expected = train(on_disk.url, run, range(1, 5), lambda step: layer.requires_grad_(step > 2))

    assert recipe_of(on_disk.url, 3, "model.tokens.weight")[0] == "regrouped-difference"
    assert_all_restore(on_disk, expected)


def test_a_weight_is_still_predicted_when_its_average_leaves_the_state(on_disk):
    run, expected = tiny("ema"), {}
    state = {**run.state, "extra": {"average": run.state["average"]}}
    del state["average"]
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        for step in range(1, 7):
            run.step()
            if step == 5:
                state["extra"].clear()
            expected[step] = saved_form({"model": run.model, "optimizer": run.optimizer})
            checkpoints.save(step).result()

    assert len(recipe_of(on_disk.url, 4, "model.head.weight")) == 2
    (recipe,) = recipe_of(on_disk.url, 5, "model.head.weight")
    assert recipe.startswith("regrouped-adam")
    for step, saved in expected.items():
        assert_same(wdcp.load(on_disk.files, step, only=list(saved)), saved)
    assert not verified(on_disk.url).damaged


def test_a_server_compacts_a_regrouped_delta(server):
    url, run = server.url("regrouped"), tiny("ema")
    with mock.patch.object(encoder, "mark_regrouped", wraps=encoder.mark_regrouped) as mark:
        expected = train(url, run, range(1, 5), max_replay=1)

    assert any(call.args[0][-1].predictor == "average" for call in mark.mock_calls if call.args[0])
    assert replays(url) == {1: 0, 2: 1, 3: 0, 4: 1}
    assert_same(wdcp.load(f"{server.store}/regrouped"), expected[4])


@pytest.mark.slow
def test_a_regrouped_step_is_copied_and_resumed(folder, tmp_path):
    expected = train(folder, tiny("ema"), range(1, 4))
    cli("copy", folder, tmp_path / "copy", check=True)
    assert_same(wdcp.load(tmp_path / "copy"), expected[3])

    run = tiny("ema", seed=1)
    with wdcp.Checkpointer(folder, run.state) as checkpoints:
        assert checkpoints.resume() == 3
        assert_same(saved_form(run.state), expected[3])
        checkpoints.save(4)
    assert_same(wdcp.load(folder, 4), expected[3])


def test_an_approximate_save_may_regroup(folder):
    expected = train(folder, tiny("ema"), range(1, 5), tolerance=0.25)

    assert recipe_of(folder, 3, "model.head.weight")[0] == "regrouped-adam-grid"
    assert not verified(folder).damaged
    torch.testing.assert_close(wdcp.load(folder)["model"], expected[4]["model"], atol=1e-3, rtol=0)


def save_grouped(url, monkeypatch, groupings, size=2000):
    """Save drifting arrays, which are named by letters, in the given bundles at each step."""
    rng, state, expected = np.random.default_rng(0), {}, {}
    for name in sorted({name for groups in groupings for name in groups.replace(" ", "")}):
        state[name] = rng.integers(1 << 30, size=size, dtype=np.int32)

    def bundle(flat, buffers, *_):
        by_name = {piece.name: piece for piece in buffers}
        groups = [tuple(by_name.pop(name) for name in group) for group in grouping.split()]
        groups += [(piece,) for piece in by_name.values()]
        return {pieces: Arrays([buffers[piece].words for piece in pieces]) for pieces in groups}

    monkeypatch.setattr(snapshots, "bundle", bundle)
    with wdcp.Checkpointer(url, state, window=len(groupings)) as checkpoints:
        for step, grouping in enumerate(groupings):  # noqa: B007
            for array in state.values():
                array[: CHUNK_ELEMENTS if step % 2 else None] += 1
            expected[step] = saved_form(state)
            checkpoints.save(step).result()
    return expected


@pytest.mark.slow
def test_bundles_of_several_chunks_merge_split_and_swap_members(on_disk, monkeypatch):
    groupings = ["a b c d", "ab cd", "ad cb", "ad cb", "dcba", "a bcd"]
    expected = save_grouped(on_disk.url, monkeypatch, groupings, CHUNK_ELEMENTS + 100)

    for step in (1, 2, 4, 5):
        assert set(recipe_of(on_disk.url, step, "b")) == {"regrouped-difference"}
    assert_all_restore(on_disk, expected)


# The last bundle needs 16 pieces of the first step in one case, and 17 in the other.
AT_THE_LIMIT = ["abcdefgh ijklmnop q", "ai", "ai", "ia"]
OVER_THE_LIMIT = ["abcdefgh ijklmnop q", "ai", "ai", "aq"]


@pytest.mark.parametrize(
    ("groupings", "predictor"), [(AT_THE_LIMIT, "regrouped-difference"), (OVER_THE_LIMIT, "whole")]
)
def test_a_bundle_is_stored_whole_if_it_would_need_too_many_pieces(
    folder, monkeypatch, groupings, predictor
):
    expected = save_grouped(folder, monkeypatch, groupings)

    assert recipe_of(folder, 3, "a") == [predictor] * 2
    assert_same(wdcp.load(folder), expected[3])


def test_a_reader_refuses_a_bundle_that_needs_too_many_pieces(folder, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_REPLAYED_PIECES", 17)
    save_grouped(folder, monkeypatch, OVER_THE_LIMIT)

    with pytest.raises(wdcp.DamagedError, match="'a' depends on more than 16 pieces"):
        wdcp.load(folder)
    assert verified(folder).newest_good_step == 2


def test_the_earlier_members_of_a_bundle_count_towards_the_size_of_a_batch(folder, monkeypatch):
    save_grouped(folder, monkeypatch, ["abcdefgh", "a"])
    monkeypatch.setattr(decoder, "_MAX_BATCH_BYTES", 16 * 8000)

    with Run.open(folder) as run, opened(run, Selection()) as found:
        (part,) = found.checkpoint.parts
        bundles = [one for one in found.reader.open(part).bundles if one[0].name in "abcdefgh"]
        assert [*map(len, decoder.chunk_chains(found.reader, part, bundles))] == [2] * 4


def test_damage_before_a_regrouping_costs_only_what_depends_on_it(folder, monkeypatch):
    expected = save_grouped(folder, monkeypatch, ["a b c", "a b c", "ab c", "ab c"])
    part = catalog(folder).timeline[0].parts[0]
    with (folder / "parts" / part).open("r+b") as file:
        file.seek(100)
        file.write(b"damage")

    with pytest.raises(wdcp.DamagedError, match=f"{part} is damaged: a chunk of 'a'"):
        wdcp.load(folder)
    assert_same(wdcp.load(folder, only="c"), {"c": expected[3]["c"]})
    report = verified(folder)
    assert list(report.damaged) == [f"parts/{part}"]
    assert not report.intact


def test_a_piece_that_the_parent_lacks_is_damage(folder):
    def index(name, recipe, size):
        record = [0, 0, 0, size, chunks.digest([np.zeros(1, np.uint8)])]
        fields = {"tree": ["dict", "state", ["dict", name, ["numpy.array", ["tensor", name]]]]}
        fields |= {"chunk_elements": CHUNK_ELEMENTS, "recipes": [recipe]}
        return packed(fields | {"bundles": [[[[name, "uint8", [1]]], [record]]]})

    writer = BareWriter(open_repository(folder))
    base = writer.save(1, index("x", [], 1), bytes(1))
    delta = writer.save(
        2, index("y", [["regrouped-difference", [0], b""]], 2), bytes(2), parent=base
    )

    with pytest.raises(wdcp.DamagedError, match="its parent lacks 'y'"):
        wdcp.load(folder)
    with Run.open(folder) as run, opened(run, Selection()) as found, Workers(1) as workers:
        state, reader = DecodedState(), found.reader
        state.apply(reader.open(base), b"", reader.read, workers)
        with pytest.raises(wdcp.DamagedError, match="its parent lacks 'y'"):
            state.apply(reader.open(delta), b"", reader.read, workers)


def test_a_server_that_lacks_a_predictor_stores_the_deltas_without_decoding_them(server, caplog):
    def mark(recipe):
        return tuple(replace(t, predictor=t.predictor.replace("average", "new")) for t in recipe)

    url = server.url("unknown-predictor")
    with mock.patch.object(encoder, "mark_regrouped", mark):
        expected = train(url, tiny("ema"), range(1, 6), max_replay=3)

    (warning,) = warnings_in(caplog.records)
    assert "Upgrade the server" in warning
    assert "'new'" in warning
    assert replays(url) == {1: 0, 2: 1, 3: 2, 4: 3, 5: 0}
    assert_same(wdcp.load(url), expected[5])
