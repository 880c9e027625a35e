"""Large bytes, text and lists are stored as small deltas, and come back as they were."""

import re
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
import torch
import zstandard
from safetensors.torch import load_file

import wdcp
from tests.forks import launch
from tests.helpers import assert_same, catalog, cli, no_warnings, replays, verified
from wdcp.codec import chunks
from wdcp.codec.predictors.edit import EDIT
from wdcp.errors import DamagedError
from wdcp.format import large, tree
from wdcp.format.part import LENGTH, Piece
from wdcp.training.save.flatten import Flattener


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def stored_bytes(url):
    held = catalog(url)
    return {one.step: held.parts[one.parts[0]].size for one in held.timeline}


def edited(data, step):
    """Grow at the start and the end, as a serialised booster does, and change in the middle."""
    half = len(data) // 2
    return noise(6, step) + data[:half] + b"new" + data[half + 3 :] + noise(500, step)


@dataclass
class Notes:
    text: str


class Holder:
    def __init__(self, data):
        self.data = data

    def state_dict(self):
        return self.data

    def load_state_dict(self, data):
        self.data = data


KINDS = {
    "bytes": lambda data: data,
    "bytearray": bytearray,
    "text": lambda data: data.decode("latin-1"),
    "surrogates": lambda data: data.decode(errors="surrogateescape"),
    "list": lambda data: [{"line": line} for line in data.split(b"\n")],
    "tuple": lambda data: tuple(data.split(b"\n")),
    "deque": lambda data: deque(data.split(b"\n"), 5000),
    "dict": lambda data: dict.fromkeys(re.split(b"[0-3]", data), 0.5),
    "nested": lambda data: {1: [None, (data,)]},
    "dataclass": lambda data: Notes(data.hex()),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@no_warnings()
def test_a_value_that_changes_a_little_costs_little_even_after_a_resume(folder, kind):
    data = noise(100_000)
    for total in (2, 4):
        state = {"value": kind(b"")}
        with wdcp.Checkpointer(folder, state) as checkpoints:
            if checkpoints.resume():
                assert_same(state["value"], kind(data))
            for step in checkpoints.steps(total):
                state["value"] = kind(data := edited(data, step))

    first, *later = stored_bytes(folder).values()
    assert len(later) == 3
    assert max(later) < first / 15


def test_a_value_of_20_mb_gives_small_deltas(folder):
    state = {"value": noise(20 << 20)[:-700]}  # It outgrows its last piece at step 2.
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in checkpoints.steps(3):
            state["value"] = edited(state["value"], step)

    assert wdcp.load(folder) == state
    assert max(stored_bytes(folder)[step] for step in (2, 3)) < (20 << 20) / 1000


@pytest.mark.parametrize("staged", [False, True])
def test_a_value_of_any_size_is_followed_compacted_verified_and_copied(on_disk, tmp_path, staged):
    sizes = [10, 5000, 16384, 16385, 70_000, 70_001, 300_000, 20_000, 0, 300_000]
    values, state = [noise(300_000)[:size] for size in sizes], {}
    options = {"max_replay": 3, "window": 20, "staging": tmp_path / "staging" if staged else None}
    with (
        wdcp.Checkpointer(on_disk.url, state, **options) as checkpoints,
        closing(wdcp.follow(on_disk.url, only="value")) as follower,
    ):
        for step, state["value"] in enumerate(values, 1):
            checkpoints.save(step)
            checkpoints.wait()
            assert next(follower)[1]["value"] == state["value"]
    wdcp.copy(on_disk.url, tmp_path / "copy")

    assert max(replays(on_disk.url).values()) == 3
    assert not verified(on_disk.url).damaged
    assert [wdcp.load(on_disk.url, step + 1)["value"] for step in range(len(sizes))] == values
    assert wdcp.load(tmp_path / "copy") == state


def test_small_values_keys_and_what_a_resume_looks_into_stay_in_the_tree():
    big = "x" * large.MIN_BYTES
    state = {
        "small": [big[1:], big[1:].encode(), [0] * large.MIN_ITEMS],
        "short": [big[:100]] * (large.MIN_ITEMS - 1),
        "keys": {big: big, "set": {big}},
        "optimizer": {"param_groups": [{"params": list(range(5000))}]},
        "scheduler": {"base_lrs": [0.5] * 5000, "_last_lr": [0.5] * 5000},
        "few keys": dict.fromkeys(range(large.MIN_KEYS - 1), 0.5),
        **{f"entry{n}": 0.5 for n in range(large.MIN_KEYS)},
    }
    flat = Flattener(state, random={})

    assert not flat.sources
    assert flat.tree[2] == tree.flatten(state, (), None)


def test_a_long_list_that_holds_arrays_and_a_value_that_is_there_twice_come_back(folder):
    data = noise(40_000)
    state = {"mixed": [*[0.5] * 1000, np.arange(3), data], "again": data}
    state["sets"] = [set(range(3000)), Counter(range(3000))]
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1)

    assert_same(wdcp.load(folder), state)


def test_only_and_skip_select_large_values_and_what_is_beside_them(folder):
    saved = {"log": {"text": "é" * 5000, "losses": [0.5] * 1000, "best": 1}}
    with wdcp.Checkpointer(folder, saved) as checkpoints:
        checkpoints.save(1)
    live = {"log": {"text": "mine", "losses": [9.0], "best": 0}}
    with wdcp.Checkpointer(folder, live) as checkpoints:
        checkpoints.resume(skip=["log.text", "log.losses.0"])

    assert live == {"log": {"text": "mine", "losses": [9.0, *[0.5] * 999], "best": 1}}
    for name, value in saved["log"].items():
        assert wdcp.load(folder, only=f"log.{name}") == {"log": {name: value}}


@pytest.mark.parametrize("held", [dict, Holder])
def test_only_and_skip_select_within_a_large_container(folder, tmp_path, held):
    scores = {f"item{n}": {"loss": n / 7, "seen": n} for n in range(large.MIN_KEYS)}
    with wdcp.Checkpointer(folder, {"scores": held(scores), "w": torch.ones(2)}) as checkpoints:
        for _ in checkpoints.steps(2):
            pass
    one = {"scores": {"item3": {"seen": 3}}}

    assert wdcp.load(folder, only="scores.item3.seen") == one
    assert [state for _, state in wdcp.follow(folder, only="*.item3.seen")] == [one]
    with pytest.raises(wdcp.MismatchError, match="absent"):
        next(wdcp.follow(folder, only="scores.absent"))
    cli("restore", folder, "--only", "scores", "-o", tmp_path / "all.pt", check=True)
    assert torch.load(tmp_path / "all.pt") == scores
    options = ("--only", "w", "--only", "*.item3.seen", "--average", 2)
    cli("restore", folder, *options, "-o", tmp_path / "mean.pt", check=True)
    assert torch.load(tmp_path / "mean.pt")["scores"] == one["scores"]

    state = {"scores": held({}), "w": torch.ones(2)}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume(skip="scores.item1*")
        checkpoints.save(3)
    kept = {key: score for key, score in scores.items() if not key.startswith("item1")}
    assert wdcp.load(folder)["scores"] == kept


def save_and_resume_on_a_rank(url):
    torch.distributed.init_process_group("gloo")
    own = noise(20_000, torch.distributed.get_rank())
    shared = wdcp.Replicated({"weight": torch.ones(64), "log": [0.5] * 1000})
    state = {"shared": shared, "own": own}
    state["table"] = dict.fromkeys(range(2000), 0.5) | {"rank": torch.distributed.get_rank()}
    with wdcp.Checkpointer(url, state) as checkpoints:
        for step in checkpoints.steps(2):
            state["own"] = own = edited(own, step)
        state["own"] = b""
        checkpoints.resume()
    assert state["own"] == own


def test_each_rank_has_its_own_and_only_equal_ones_survive_a_change_of_world_size(folder):
    assert launch(save_and_resume_on_a_rank, folder, ranks=2) == [0, 0]
    state = {"shared": {"weight": torch.zeros(64), "log": []}, "own": b""}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        with pytest.raises(wdcp.MismatchError, match=r"skip=\['own', 'table'\]"):
            checkpoints.resume()
        checkpoints.resume(skip=["own", "table.rank"])

    assert state["table"] == dict.fromkeys(range(2000), 0.5)
    assert_same(state["shared"], {"weight": torch.ones(64), "log": [0.5] * 1000})


def test_an_imported_large_value_can_be_compared_and_restored(folder, tmp_path):
    state = {"weight": torch.ones(2), "log": [{"loss": n / 7} for n in range(1000)]}
    torch.save(state, tmp_path / "in.pt")
    cli("import", tmp_path / "in.pt", folder, check=True)
    cli("restore", folder, "-o", tmp_path / "out.pt", check=True)
    assert_same(torch.load(tmp_path / "out.pt"), state)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.resume()
        state["log"].append({"loss": 0.0})
        checkpoints.save(1)

    assert "log.#bytes0" in cli("diff", folder, 0, 1, check=True).stdout


def test_restore_writes_a_value_as_a_raw_file_and_leaves_it_out_of_safetensors(folder, tmp_path):
    state = {"model": Holder(noise(40_000)), "notes": {"text": "é"}, "weight": torch.ones(2)}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1)

    def restore(name, *options):
        return cli("restore", folder, "-o", tmp_path / name, *options)

    restore("model.ubj")
    restore("notes.md", "--format", "raw", "--only", "notes.text")
    restore("all.safetensors")
    refused = restore("weight.txt", "--only", "weight")

    assert (tmp_path / "model.ubj").read_bytes() == state["model"].data
    assert (tmp_path / "notes.md").read_bytes() == "é".encode()
    assert list(load_file(tmp_path / "all.safetensors")) == ["weight"]
    assert refused.returncode
    assert "--only" in refused.stderr
    assert not (tmp_path / "weight.txt").exists()


def block(frame, extra=0):
    return LENGTH.pack(len(frame) + extra) + frame


@pytest.mark.parametrize(
    "data",
    [
        b"\1",
        block(b"not zstd"),
        block(zstandard.compress(bytes(99))),
        block(zstandard.compress(bytes(101))),
        block(zstandard.compress(bytes(100)), extra=1),
        block(zstandard.compress(bytes(100))) + b"\0",
    ],
)
def test_a_malformed_edit_is_damage(data):
    with pytest.raises(DamagedError):
        chunks.decode((EDIT.term(),), data, [np.zeros(100, np.uint8)])


@pytest.mark.parametrize(
    "node",
    [
        ["large", 5, ["tensor", "a"]],
        ["large", -1, ["tensor", "a"]],
        ["large", 8, ["tensor", "a"], ["tensor", "a"]],
        ["large", 1, b"a"],
        ["packed", b"\xdd\xff\xff\xff\xff"],
        ["packed", msgspec.msgpack.encode([1, 2])],
        ["packed", msgspec.msgpack.encode(["list", ["tensor", "a"]])],
        ["packed", "text"],
    ],
)
def test_a_malformed_node_is_damage(node):
    with pytest.raises(DamagedError):
        tree.build(node, lambda *_: (Piece("a", "uint8", (4,)), np.zeros(4, np.uint8)))
