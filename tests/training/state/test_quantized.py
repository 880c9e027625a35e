"""Tensor subclasses and quantized tensors, which are stored as plain tensors without pickle."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_map_only

import wdcp
from tests.helpers import assert_same
from tests.interchange.helpers import run as command
from tests.training.state.trips import resume, save
from wdcp.errors import MismatchError
from wdcp.training.save import snapshots

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Labelled(torch.Tensor):
    pass


class Scaled(torch.Tensor):
    """A wrapper subclass, which has no memory of its own."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return Scaled(args[0].codes, args[0].scale)
        args = tree_map_only(Scaled, lambda one: one.codes * one.scale, args)
        return operation(*args, **(kwargs or {}))


class Packed(nn.Parameter):
    pass


class PackedLayer(nn.Module):
    """Like bitsandbytes' layers, it saves parts of its weight that it makes anew each time."""

    def __init__(self):
        super().__init__()
        self.weight = Packed(torch.rand(64, 64), requires_grad=False)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight.stats.absmax"] = self.weight.amax(0)


def scaled(seed, length=4):
    return Scaled(torch.arange(length, dtype=torch.int8) + seed, seed + 0.5)


def holder(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


@pytest.fixture
def copied(monkeypatch):
    """The names of the tensors that each save copied."""
    names, copy_now = [], snapshots.copy_now

    def record(copies):
        every = (source.piece.name for source, _ in copies)
        names.append({name for name in every if not name.startswith("wdcp.")})
        copy_now(copies)

    monkeypatch.setattr(snapshots, "copy_now", record)
    return names


def test_a_plain_subclass_comes_back_with_its_class_and_attributes(folder):
    def labelled(value):
        tensor = torch.full((3,), value).as_subclass(Labelled)
        tensor.label = {"mean": torch.tensor(value)}
        return tensor

    save(folder, {"filled": labelled(1.0), "new": labelled(1.0), "weight": Packed(torch.ones(2))})
    live = {"filled": (filled := labelled(2.0)), "new": None, "weight": Packed(torch.zeros(2))}
    resume(folder, live)

    for one in (filled, live["new"], wdcp.load(folder)["new"]):
        assert (type(one), one.tolist(), one.label["mean"].item()) == (Labelled, [1, 1, 1], 1)
    assert (type(live["weight"]), live["weight"].tolist()) == (Packed, [1, 1])


def test_a_wrapper_subclass_is_filled_or_rebuilt(folder):
    save(folder, {"model": holder(scaled(1)), "new": scaled(1)})
    weight = (model := holder(scaled(2))).weight
    live = resume(folder, {"model": model, "new": None})

    assert model.weight is weight
    for one in (weight, live["new"], wdcp.load(folder)["model"]["weight"]):
        assert type(one) is Scaled
        assert_same(one + 0, scaled(1) + 0)


@pytest.mark.parametrize("live", [torch.ones(4), scaled(1, 5)], ids=["plain", "longer"])
def test_a_wrapper_subclass_is_refused_by_another_kind_of_weight(folder, live):
    save(folder, {"model": holder(scaled(1))})
    with pytest.raises(MismatchError, match=r"weight: saved as a float32 Scaled of shape \[4\]"):
        resume(folder, {"model": holder(live)})


def test_a_subclass_that_is_not_defined_loads_as_its_parts(folder):
    wrapper, plain = type("Wrapper", (Scaled,), {}), type("Plain", (Labelled,), {})
    save(
        folder, {"wrapper": wrapper(torch.ones(2), 3.0), "plain": torch.ones(1).as_subclass(plain)}
    )
    wrapper.__qualname__ = plain.__qualname__ = "Renamed"
    expected = {"wrapper": {"codes": torch.ones(2), "scale": 3.0}, "plain": torch.ones(1)}
    assert_same(wdcp.load(folder), expected)


def test_the_parts_of_a_trusted_frozen_weight_are_read_only_when_it_changes(folder, copied):
    model = nn.ModuleList([PackedLayer(), holder(scaled(1)), nn.Linear(2, 2, bias=False)])
    with wdcp.Checkpointer(folder, {"model": model}, frozen="trust") as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
        model[0].weight += 1
        model[1].weight.codes += 1
        checkpoints.save(3)

    assert copied[1] == {"model.2.weight"}
    loaded = wdcp.load(folder)["model"]
    assert loaded["0.weight.stats.absmax"].tolist() == model[0].weight.amax(0).tolist()
    assert_same(loaded["1.weight"].codes, model[1].weight.codes)


def per_channel(values, dtype, zero_point_type=torch.int64):
    zero_points = torch.arange(3, dtype=zero_point_type)
    return torch.quantize_per_channel(values, values.amax(1) / 9, zero_points, 0, dtype)


QUANTIZE = {
    "qint8": lambda x: torch.quantize_per_tensor(x, x.max().item() / 99, 3, torch.qint8),
    "qint32": lambda x: torch.quantize_per_tensor(x, x.max().item() / 99, 3, torch.qint32).t(),
    "quint4x2": lambda x: torch.quantize_per_tensor(x, x.max().item() / 9, 3, torch.quint4x2),
    "per_channel": lambda x: per_channel(x, torch.qint8),
    "float_zero_points": lambda x: per_channel(x, torch.quint8, torch.float32),
}


@pytest.mark.parametrize("quantize", QUANTIZE.values(), ids=QUANTIZE)
def test_a_quantized_tensor_comes_back(folder, quantize):
    tensor, live = quantize(torch.rand(3, 4)), quantize(torch.rand(3, 4) * 2)
    save(folder, {"x": tensor})
    resume(folder, {"x": live})
    for one in (live, wdcp.load(folder)["x"]):
        assert (one.dtype, one.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert_same(one.int_repr().tolist(), tensor.int_repr().tolist())
        assert_same(one.dequantize().tolist(), tensor.dequantize().tolist())


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_a_dynamically_quantized_module_is_loaded(folder, layer, dtype):
    model, fresh = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 4)), dtype=dtype)
        for _ in range(2)
    )
    save(folder, {"model": model})
    resume(folder, {"model": fresh})
    rows = torch.ones(1, 2, 4) if layer is nn.LSTM else torch.ones(2, 4)
    assert_same(fresh(rows), model(rows))


def test_restore_casts_no_part_of_a_quantized_tensor(folder, tmp_path):
    fine = torch.rand(3, 4)
    four_bit = {"w.absmax": fine.clone(), "w.quant_state.bitsandbytes__nf4": torch.ones(1).byte()}
    state = {"q": per_channel(fine, torch.qint8), "wrapper": Scaled(fine.clone(), 2), "plain": fine}
    save(folder, state | {"model": four_bit})

    command("restore", folder, "-o", tmp_path / "out.safetensors", "--dtype", "float16")

    written = load_file(tmp_path / "out.safetensors")
    assert {name for name, one in written.items() if one.dtype == torch.float16} == {"plain"}
    assert_same(written["q.scale"], state["q"].q_per_channel_scales())
    assert_same([written["wrapper.codes"], written["model.w.absmax"]], [fine, fine])


def train(run, total, build, **options):
    """Train to `total`. A resumed run starts from other weights than the first one did."""
    torch.manual_seed(run.exists())
    model, optimizer = build()
    state = {"model": model, "optimizer": optimizer}
    with wdcp.Checkpointer(run, state, **options) as checkpoints:
        for _ in checkpoints.steps(total):
            optimizer.zero_grad()
            model(torch.randn(4, 64)).square().mean().backward()
            optimizer.step()
    return model(torch.ones(2, 64))


def assert_resumes_exactly(tmp_path, build, **options):
    train(tmp_path / "broken", 2, build, **options)
    resumed = train(tmp_path / "broken", 4, build, **options)
    assert_same(resumed, train(tmp_path / "unbroken", 4, build, **options))


@pytest.mark.extra
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_with_8_bit_adam_resumes_exactly_and_reads_no_frozen_weight(tmp_path, copied, bits):
    import bitsandbytes as bnb

    def build():
        if bits == 4:
            base = bnb.nn.Linear4bit(64, 64, compute_dtype=torch.bfloat16, quant_type="nf4")
        else:
            base = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        model = nn.Sequential(base.requires_grad_(False), nn.Linear(64, 64)).to("cpu")
        model[0].bias.data = model[0].bias.data.half()  # The first forward pass casts it back.
        return model, bnb.optim.Adam8bit(model[1].parameters())

    assert_resumes_exactly(tmp_path, build, frozen="trust")
    assert "model.0.weight" in copied[0]
    assert not any(
        name.startswith("model.0.weight") for name in copied[-1] - {"model.0.weight_format"}
    )


@pytest.mark.extra
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_weights_and_low_bit_optimizers_resume_exactly(tmp_path, monkeypatch, name):
    import torchao.optim
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64))
        quantize_(model[:1], Int8WeightOnlyConfig())
        return model, getattr(torchao.optim, name)(model[1].parameters())

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_resumes_exactly(tmp_path, build, frozen="trust")
