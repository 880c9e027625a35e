"""What cannot be stored exactly is refused at `save`, by its path."""

import enum
import os
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import wdcp
from tests.helpers import assert_same, files, steps
from tests.training.state.trips import resume, save
from wdcp.errors import UnstorableError, UsageError
from wdcp.format import limits

Pair = namedtuple("Pair", "tensor count")
Colour = enum.IntEnum("Colour", "RED")


class Witness:
    """Notes each process that unpickles it."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        vars(self).update(state)
        (self.folder / str(os.getpid())).touch()


def cycle():
    loop = []
    loop += [loop, loop]
    return loop


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


def unsorted_csr():
    return torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], (1, 2), check_invariants=False)


REFUSED = {
    "meta": (lambda: torch.ones(2, device="meta"), "Materialise"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1)]), "unbind"),
    "lazy": (lambda: nn.LazyLinear(2), "forward pass"),
    "invalid_sparse": (unsorted_csr, "Sort its indices"),
    "many_dimensions": (lambda: torch.ones([1] * 33), "Reshape"),
    "vast_and_empty": (lambda: torch.empty(0, 1 << 60), "Reshape"),
    "object": (object, "allow_pickle"),
    "function": (lambda: print, "allow_pickle"),
    "function_in_data": (lambda: SimpleNamespace(hook=print), "allow_pickle"),
    "extension_type": (lambda: torch.ones(1).max(0), "allow_pickle"),
    "object_array": (lambda: np.array([None]), "allow_pickle"),
    "masked_array": (lambda: np.ma.array([1], mask=[True]), "allow_pickle"),
    "reordered_fields": (lambda: np.zeros(1, "i4,i4")[["f1", "f0"]], "allow_pickle"),
    "module_as_key": (lambda: {nn.ReLU(): 1}, "names as keys"),
    "tensor_in_key": (lambda: {(1, torch.ones(1)): 1}, "names as keys"),
    "module_in_set": (lambda: {nn.ReLU()}, "a list"),
    "cycle": (cycle, "contains itself"),
    "deep": (lambda: nested(limits.MAX_NESTING, []), "Flatten"),
    "long_name": (lambda: {"k" * limits.MAX_NAME_LENGTH: torch.ones(1)}, "shorter keys"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("make", "hint"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_path_and_the_fix_and_changes_nothing(folder, make, hint):
    state = {"weights": torch.zeros(9), "extra": {}}
    with wdcp.Checkpointer(folder, state) as checkpoints:
        checkpoints.save(1).result()
        before = files(folder)
        state["weights"] += 1
        state["extra"]["bad"] = make()

        with pytest.raises(UnstorableError, match=rf"(?s)Cannot store extra\.bad.*{hint}"):
            checkpoints.save(2)

        assert files(folder) == before
        del state["extra"]["bad"]
        checkpoints.save(2)
    assert_same(wdcp.load(folder), state)


def test_a_cycle_that_is_there_from_the_start_is_refused_too(folder):
    state = {"weights": torch.zeros(9), "bad": cycle()}

    with (
        wdcp.Checkpointer(folder, state) as checkpoints,
        pytest.raises(UnstorableError, match="contains itself"),
    ):
        list(checkpoints.steps(1))


def test_a_state_right_at_the_limits_loads(on_disk):
    state = {
        "deep": nested(limits.MAX_NESTING - 1, torch.ones(1)),
        "k" * limits.MAX_NAME_LENGTH: torch.ones([1] * limits.MAX_DIMENSIONS),
    }
    save(on_disk.url, state)
    assert_same(wdcp.load(on_disk.url), state)


def test_too_many_tensors_are_refused(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSORS", 100)
    with pytest.raises(UnstorableError, match=r"many\.100: .* limit of 100 tensors"):
        save(folder, {"many": list(torch.ones(101))})


def test_too_large_an_index_fails_that_save_only(on_disk):
    state = {"blob": {bytes(limits.MAX_RECORD_BYTES)}}  # What a set holds stays in the index.
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(UnstorableError, match=r"over the limit.*tensors or arrays"):
            checkpoints.wait()
        state["blob"] = b""
        checkpoints.save(2)
    assert steps(on_disk.url) == [2]


def test_pickle_loads_only_with_allow_pickle_and_only_in_that_process(on_disk, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    state = {"witness": Witness(seen), "count": 1}
    with wdcp.Checkpointer(on_disk.url, state, allow_pickle=True, max_replay=1) as checkpoints:
        for step in range(3):
            checkpoints.save(step)
    (seen / str(os.getpid())).unlink()

    with pytest.raises(UsageError, match=r"witness .*allow_pickle=True"):
        wdcp.load(on_disk.url)
    with pytest.raises(UsageError, match=r"witness .*allow_pickle=True"):
        resume(on_disk.url, {})
    assert wdcp.load(on_disk.url, only="count") == resume(on_disk.url, {}, "witness")
    assert os.listdir(seen) == []
    assert wdcp.load(on_disk.url, allow_pickle=True)["witness"].folder == seen
    assert os.listdir(seen) == [str(os.getpid())]


def test_pickled_values_are_assigned_whole(folder):
    state = {"pair": Pair(torch.ones(2), 3), "by_colour": {Colour.RED: 1}}
    save(folder, state, allow_pickle=True)
    live = {"pair": Pair(torch.zeros(0), 0), "by_colour": {}}
    assert_same(resume(folder, live, allow_pickle=True), state)


class NeedsArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize("value", [lambda: 1, NeedsArguments(1, 2)], ids=["dumping", "loading"])
def test_what_pickle_cannot_bring_back_is_refused(folder, value):
    with pytest.raises(UnstorableError, match=r"bad: .*pickle fails on"):
        save(folder, {"bad": value}, allow_pickle=True)
