"""Following a run into live objects."""

import pytest
import torch

import wdcp
from tests.following.helpers import Trainer, cast, evaluator
from tests.helpers import assert_same, no_warnings, saved_form, tiny
from wdcp.training import follow


def addresses(model):
    return [one.data_ptr() for one in model.state_dict().values()]


@pytest.fixture
def requests(monkeypatch):
    """What `follow` has asked its sources for."""
    made, updates = [], follow.updates

    def noting(url, request, **options):
        made.append(request)
        return updates(url, request, **options)

    monkeypatch.setattr(follow, "updates", noting)
    return made


@pytest.mark.parametrize(
    ("recipe", "dtype", "asked"),
    [
        ("fp32", torch.float32, None),
        ("fp32", torch.bfloat16, "bfloat16"),
        ("bf16", torch.float32, None),
    ],
)
def test_a_model_is_updated_in_place_in_its_own_dtype(on_disk, requests, recipe, dtype, asked):
    into = {"model": (model := evaluator(dtype))}
    followed, before = wdcp.follow(on_disk.url, into=into), addresses(model)
    with Trainer(on_disk.url, tiny(recipe), max_replay=2) as trainer, no_warnings():
        for _ in range(4):
            trainer.advance()
            record, state = next(followed)
            assert state is into
            trainer.check((record, saved_form(into)), dtype=dtype)

    assert addresses(model) == before
    assert [(one.only, one.dtype) for one in requests] == [(("model",), asked)]


def test_each_tensor_of_a_mixed_model_is_rounded_once(on_disk):
    model = evaluator()
    model.head.float()
    model.tokens.half()
    with Trainer(on_disk.url) as trainer:
        trainer.advance()

    next(wdcp.follow(on_disk.url, into={"model": model}))

    for name, weight in model.state_dict().items():
        assert_same(weight, trainer.saved[1]["model"][name].to(weight.dtype), name)
    assert len({one.dtype for one in model.parameters()}) == 3


def test_only_leaves_the_rest_of_the_model_alone(on_disk):
    model = evaluator()
    expected = saved_form({"model": model})["model"]
    with Trainer(on_disk.url) as trainer:
        trainer.advance()

    next(wdcp.follow(on_disk.url, only="model.head", into={"model": model}))

    trained = cast(trainer.saved[1]["model"], torch.bfloat16)
    expected.update({name: trained[name] for name in trained if name.startswith("head.")})
    assert_same(model.state_dict(), expected)


def test_what_the_evaluator_changes_is_set_right_at_the_next_step(on_disk):
    into = {"model": evaluator(torch.float32)}
    followed = wdcp.follow(on_disk.url, into=into)
    with Trainer(on_disk.url, tiny("frozen")) as trainer:
        for _ in range(2):
            trainer.advance()
            trainer.check((next(followed)[0], saved_form(into)))
            with torch.no_grad():
                into["model"].tokens.weight.zero_()


class Keeper(torch.nn.Module):
    """Keeps the very tensors that it is asked to load."""

    def __init__(self):
        super().__init__()
        self.extra = torch.zeros(4)
        self.register_buffer("table", torch.zeros(4))

    def get_extra_state(self):
        return self.extra

    def _load_from_state_dict(self, state, prefix, *_):
        self.extra, self.table = state[f"{prefix}_extra_state"], state[f"{prefix}table"]


def test_what_an_object_keeps_from_a_load_is_its_own_to_change(on_disk):
    weight = torch.nn.Parameter(torch.zeros(4))
    saved = {"model": Keeper(), "tied": {"a": weight, "b": weight}}
    into = {"model": Keeper(), "tied": {"a": torch.nn.Parameter(torch.ones(4)), "b": None}}
    followed = wdcp.follow(on_disk.url, into=into)
    with wdcp.Checkpointer(on_disk.url, saved) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step).result()
            next(followed)

            for kept in (into["model"].extra, into["model"].table, into["tied"]["b"].detach()):
                assert kept.tolist() == [0] * 4
                kept += 1


def test_an_optimizer_beside_a_short_model_keeps_its_dtype(on_disk):
    other = tiny(seed=3)
    into = {"model": evaluator(), "scheduler": other.scheduler, "optimizer": other.optimizer}
    with Trainer(on_disk.url) as trainer:
        trainer.advance(2)

    with no_warnings():
        next(wdcp.follow(on_disk.url, into=into))

    saved = trainer.saved[2]
    assert_same(saved_form(into), saved | {"model": cast(saved["model"], torch.bfloat16)})


def test_declared_shards_get_their_part_in_their_dtype(on_disk, requests):
    whole = torch.linspace(0, 1, 35, dtype=torch.float64).reshape(5, 7)
    with wdcp.Checkpointer(on_disk.url, {"rows": whole, "flat": -whole, "all": 2 * whole}) as saver:
        saver.save(1)
    rows, flat, everything = (torch.zeros(s, dtype=torch.bfloat16) for s in ((2, 3), 11, (5, 7)))
    into = {
        "rows": wdcp.Sharded(rows, (5, 7), (1, 2)),
        "flat": wdcp.Sharded(flat, (5, 7), 4),
        "all": wdcp.Replicated(everything),
    }

    for dtype in (None, "float32"):
        next(wdcp.follow(on_disk.url, into=into, dtype=dtype))

        assert_same(rows, whole[1:3, 2:5].bfloat16())
        assert_same(flat, -whole.reshape(-1)[4:15].bfloat16())
        assert_same(everything, 2 * whole.bfloat16())
        for one in (rows, flat, everything):
            one.zero_()
    assert [one.dtype for one in requests] == ["bfloat16", "float32"]


def test_a_model_that_does_not_fit_is_refused_and_left_as_it_was(on_disk):
    model = evaluator()
    model.head = torch.nn.Linear(32, 7, bias=False, dtype=torch.bfloat16)
    before = saved_form({"model": model})
    with Trainer(on_disk.url) as trainer:
        trainer.advance()

    with pytest.raises(wdcp.MismatchError, match=r"model\.head\.weight: saved as"):
        next(wdcp.follow(on_disk.url, into={"model": model}))
    with pytest.raises(wdcp.MismatchError, match="no entry 'net'"):
        next(wdcp.follow(on_disk.url, into={"net": model}))
    assert_same(saved_form({"model": model}), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_stays_there(folder):
    into = {"model": (model := evaluator().cuda())}
    followed, before = wdcp.follow(folder, into=into), addresses(model)
    with Trainer(folder) as trainer:
        for _ in range(2):
            trainer.advance()
            trainer.check((next(followed)[0], saved_form(into)), dtype=torch.bfloat16)

    assert addresses(model) == before
