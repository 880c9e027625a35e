"""Dataclasses and other ordinary values are stored as data, and come back as themselves."""

import argparse
import copy
import dataclasses
import datetime as dt
import enum
import subprocess
import sys
import tempfile
import uuid
from collections import OrderedDict, UserDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import wdcp
from tests.helpers import assert_same
from tests.training.state.trips import resume, save


@dataclasses.dataclass
class Settings:
    rate: Any = 0.1
    extra: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any


class Transition(NamedTuple):
    seen: Any
    reward: Any = 0.0


class Mode(enum.Enum):
    FAST = enum.auto()
    SLOW = "slow"


class Permission(enum.IntFlag):
    READ = 1
    WRITE = 2


class Label(str):
    def __str__(self):
        return "not the text"


class Tagged(list):
    pass


class Ordered(OrderedDict):
    pass


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def tagged(items):
    made = Tagged(items)
    made.tag = "kept"
    return made


def parts(value):
    """Describe a value as builtins and class names, so that `assert_same` can compare it."""
    if isinstance(value, nn.Module):
        return parts(dict(value.state_dict()))
    if dataclasses.is_dataclass(value):
        inside = {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
    elif isinstance(value, SimpleNamespace | argparse.Namespace):
        inside = vars(value)
    elif isinstance(value, dict | UserDict):
        inside = value
    elif isinstance(value, list | tuple | deque):
        inside = dict(enumerate(value)) | getattr(value, "__dict__", {})
    elif isinstance(value, set):
        return value
    else:
        return value if isinstance(value, torch.Tensor | np.ndarray) else (type(value), repr(value))
    return type(value), [(repr(key), parts(item)) for key, item in inside.items()]


SMALL = [
    dt.datetime(2024, 1, 2, 3, 4, 5, 6, dt.timezone(dt.timedelta(hours=2), "X"), fold=1),
    *(dt.date(2024, 2, 29), dt.time(1, 2, tzinfo=dt.UTC), dt.timedelta(-1, 2, 3)),
    *(Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), PureWindowsPath("c:/a")),
    *(Mode.FAST, Mode.SLOW, Permission.READ | Permission.WRITE, Permission(0)),
    *(Label("text"), torch.__version__),
]
VALUES = [
    *SMALL,
    *(Settings(0.5, [Settings()]), Frozen(torch.ones(2)), Transition(np.zeros(2), 1.0)),
    *(argparse.Namespace(rate=0.1), SimpleNamespace(rate=0.1), UserDict(a=1)),
    *(tagged([1]), Ordered(b=1, a=2), Dotted(rate=0.1), {Mode.FAST: 1, Frozen(2): 3}),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_itself_without_pickle(folder, value, caplog):
    save(folder, {"value": value})

    assert_same(parts(wdcp.load(folder)["value"]), parts(value))
    assert_same(parts(resume(folder, {"value": None})["value"]), parts(value))
    assert not caplog.messages


def test_the_live_object_is_filled_and_keeps_what_lives_in_it(on_disk):
    saved = Settings(0.5, Transition(nn.Linear(2, 2), Frozen(torch.ones(2))))
    save(on_disk.url, {"x": {"settings": saved}, "dotted": Dotted(rate=2)})
    model, tensor, dotted = nn.Linear(2, 2), torch.zeros(2), Dotted(rate=1)
    live = Settings(0.1, Transition(model, Frozen(tensor)))

    resume(on_disk.url, {"x": {"settings": live}, "dotted": dotted})

    assert live.extra.seen is model
    assert live.extra.reward.value is tensor
    assert_same(parts(live), parts(saved))
    assert dotted.rate == dotted["rate"] == 2


def test_a_class_may_move_and_gain_a_field(folder):
    save(folder, {"x": Settings(0.5)})
    moved = dataclasses.make_dataclass("Settings", ["rate", "extra", "new"])(0, 0, "live")

    resume(folder, {"x": moved})

    assert vars(moved) == {"rate": 0.5, "extra": None, "new": "live"}


def test_one_live_object_in_many_places_does_not_take_all_their_values(folder):
    save(folder, {"x": [Settings(1), Settings(2)]})

    assert resume(folder, {"x": [Settings()] * 2})["x"] == [Settings(1), Settings(2)]


def test_containers_and_the_tensors_in_data_objects_may_have_grown(folder):
    saved = {
        "list": [torch.ones(1), torch.ones(2)],
        "dict": {"a": torch.ones(1), "b": np.ones(3)},
        "replay": deque([Transition(torch.ones(1))] * 2, 5),
        "empty": torch.ones(3),
        "record": Settings(torch.ones(4)),
    }
    save(folder, saved)
    first = torch.zeros(1)
    live = {"list": [first], "dict": {"a": torch.zeros(1)}, "replay": deque(maxlen=5)}
    live |= {"empty": torch.empty(0), "record": Settings(torch.zeros(1))}

    assert_same(parts(resume(folder, live)), parts(saved))
    assert live["list"][0] is first


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize(
    ("built", "saved"),
    [
        (torch.tensor(0), torch.tensor(0.5)),
        (torch.zeros(1), None),
        (deque([np.zeros(2)] * 2), deque([np.ones(2), np.zeros(2)])),
        ([torch.zeros(1)] * 3, [torch.ones(1)]),
    ],
    ids=["dtype", "gone", "untied", "shorter"],
)
def test_a_field_that_no_longer_fits_is_replaced(folder, built, saved, allow_pickle):
    save(folder, {"x": Settings(saved)}, allow_pickle=allow_pickle)
    live = Settings(copy.deepcopy(built))

    resume(folder, {"x": live}, allow_pickle=allow_pickle)

    assert_same(parts(live), parts(Settings(saved)))


def test_a_trained_tensor_in_a_field_is_never_replaced(folder):
    save(folder, {"x": Settings(torch.ones(2))})

    with pytest.raises(wdcp.MismatchError, match=r"x\.rate: .*\[2\].*\[3\]"):
        resume(folder, {"x": Settings(torch.ones(3, requires_grad=True))})


def test_with_pickle_a_data_object_keeps_its_cycles_aliases_and_late_modules(folder):
    parent, shared, module = Settings(), [1], nn.Linear(1, 1)
    parent.extra = Settings(parent)
    saved = {"tree": parent, "alias": Settings(shared, [shared]), "late": Settings(module)}
    save(folder, saved, allow_pickle=True)
    live = {"tree": Settings(), "alias": Settings([], []), "late": Settings(None)}

    resume(folder, live, allow_pickle=True)

    assert live["tree"].extra.rate is live["tree"]
    assert live["alias"].extra[0] is live["alias"].rate
    assert_same(parts(live["late"]), parts(saved["late"]))


def test_inner_lists_keep_their_identity_unless_one_list_would_take_two_values(folder):
    saved = {"log": {"train": [1], "val": [2]}, "best": [3], "last": [4], "a": [5], "b": [5]}
    save(folder, saved)
    train, diverged, still_one = [], [], []
    live = {"log": {"train": train, "val": []}, "best": diverged, "last": diverged}

    resume(folder, live := live | {"a": still_one, "b": still_one})

    assert live == saved
    assert live["log"]["train"] is train
    assert live["a"] is live["b"] is still_one


class Counts:
    def __init__(self):
        self.table = defaultdict(lambda: defaultdict(lambda: 7))

    def state_dict(self):
        return {"table": self.table}

    def load_state_dict(self, state):
        self.table = state["table"]


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_a_defaultdict_keeps_the_live_one_s_function(folder, allow_pickle):
    saved, live = Counts(), [Counts(), Counts()]
    saved.table["a"]["b"] += 1
    save(folder, {"object": saved, "bare": saved.table}, allow_pickle=allow_pickle)

    resume(folder, {"object": live[0], "bare": live[1].table})

    for table in (one.table for one in live):
        assert (table["a"]["b"], table["a"]["new"], table["new"]["new"]) == (8, 7, 7)


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.then = lr_scheduler.CosineAnnealingLR(optimizer, 9)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.then.step()


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_an_object_within_another_s_state_stays_bound_to_the_live_ones(tmp_path, allow_pickle):
    def rate_after(url, total):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer, "scheduler": WarmUp(optimizer)}
        with wdcp.Checkpointer(url, state, allow_pickle=allow_pickle) as checkpoints:
            for _ in checkpoints.steps(total):
                optimizer.step()
                state["scheduler"].step()
        return optimizer.param_groups[0]["lr"]

    stopped = rate_after(tmp_path / "broken", 5)

    assert rate_after(tmp_path / "broken", 8) == rate_after(tmp_path / "unbroken", 8) != stopped


def test_an_object_that_is_made_late_must_be_built_before_the_resume(folder):
    save(folder, {"average": nn.Linear(1, 1)})

    with pytest.raises(wdcp.MismatchError, match=r"average: .*Build it before resuming"):
        resume(folder, {"average": None})


NOISY = """
import dataclasses, pathlib
def note(text):
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        file.write(text)
note("import ")

@dataclasses.dataclass
class Noisy:
    value: int
    def __new__(cls, *_): note("new "); return super().__new__(cls)
    def __setattr__(self, *pair): note("set "); super().__setattr__(*pair)
    def __setstate__(self, _): note("setstate ")
"""


def test_loading_imports_nothing_and_runs_none_of_a_class_s_code(
    folder, tmp_path, monkeypatch, caplog
):
    (tmp_path / "noisy.py").write_text(NOISY)
    script = "import noisy, wdcp; wdcp.Checkpointer('run', {'x': noisy.Noisy(3)}).save(1).result()"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    (tmp_path / "calls").unlink()
    monkeypatch.syspath_prepend(tmp_path)

    assert wdcp.load(folder) == resume(folder, {}) == {"x": {"value": 3}}
    assert not (tmp_path / "calls").exists()
    (warning,) = caplog.messages
    assert "noisy:Noisy comes back as plain data: define or import" in warning

    loaded = wdcp.load(folder, allow_pickle=True)["x"]

    assert (type(loaded).__name__, loaded.value) == ("Noisy", 3)
    assert (tmp_path / "calls").read_text() == "import "


@pytest.mark.extra
def test_omegaconf_attrs_and_pydantic_are_data(folder):
    omegaconf, attrs, pydantic = map(pytest.importorskip, ["omegaconf", "attrs", "pydantic"])

    def build(rate):
        config = omegaconf.OmegaConf.create({"rate": rate, "same": "${rate}", "sub": {"a": [rate]}})
        omegaconf.OmegaConf.set_readonly(config, True)
        return {"config": config, "attrs": record(rate), "model": model(rate=rate)}

    record = attrs.make_class("Record", ["rate"], slots=True)
    model = pydantic.create_model("Model", rate=(float, ...))
    save(folder, saved := build(0.5))
    live = build(0.1)
    held, child = dict(live), live["config"].sub

    resume(folder, live)

    assert held == saved == wdcp.load(folder)
    assert (held["config"].same, child.a) == (0.5, [0.5])
    assert omegaconf.OmegaConf.is_readonly(held["config"])
    assert omegaconf.OmegaConf.is_interpolation(wdcp.load(folder)["config"], "same")


def seeded(make):
    def build(seed):
        torch.manual_seed(seed)
        return make(seed)

    return build


# Each strategy gives a function from a seed to a value. Two seeds give the same structure.
LEAVES = st.sampled_from(
    [
        *(lambda seed: seed, lambda seed: seed / 3, str, lambda seed: bytes(seed), lambda _: None),
        lambda seed: Path(str(seed)),
        lambda seed: np.full(3, seed, np.int16),
        seeded(lambda _: torch.randn(2, 3)),
        seeded(lambda _: torch.randn(2).bfloat16()),
        seeded(lambda _: nn.Linear(2, 1)),
        lambda seed: {seed, "a"},
        lambda seed: list(range(seed)),
        *(lambda seed, at=at: SMALL[(at + seed) % len(SMALL)] for at in range(0, len(SMALL), 3)),
    ]
)
CONTAINERS = st.sampled_from(
    [
        *(list, tuple, deque, tagged),
        *(lambda items: Settings(*items), lambda items: Transition(*items)),
        lambda items: Frozen(items[0]),
        *(
            lambda items, kind=kind: kind(**dict(zip("ab", items, strict=False)))
            for kind in (dict, OrderedDict, Ordered, Dotted, UserDict, SimpleNamespace)
        ),
        lambda items: argparse.Namespace(first=items[0]),
        lambda items: defaultdict(lambda: 0, {Mode.FAST: items[0]}),
    ]
)
BUILDERS = st.recursive(
    LEAVES,
    lambda inner: st.builds(
        lambda kind, makers: lambda seed: kind([make(seed) for make in makers]),
        CONTAINERS,
        st.lists(inner, min_size=1, max_size=2),
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.lists(BUILDERS, min_size=1, max_size=4))
def test_any_state_resumes_into_fresh_objects(builders):
    saved, fresh = ({str(at): one(seed) for at, one in enumerate(builders)} for seed in (5, 2))
    with tempfile.TemporaryDirectory() as folder:
        save(folder, saved)
        resume(folder, fresh)

    assert_same(parts(fresh), parts(saved))
