"""What `wdcp import` keeps of ordinary files, what it leaves out, and the formats that it names."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gzip
import pathlib
import pickle
import random
import sys
import tarfile
import types
import uuid
import zipfile
import zoneinfo

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import wdcp
from tests.helpers import assert_same, catalog
from tests.interchange.helpers import run
from tests.interchange.test_import import Touch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

Point = collections.namedtuple("Point", "x y")
Box = collections.namedtuple("Box", "item")


class Stage(enum.Enum):
    FIT = "fit"


class Settings(dict):
    pass


@dataclasses.dataclass
class Config:
    rate: float
    stage: Stage


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    rate: float


class Opaque:
    """Pickle rebuilds this by a call that does not show which argument is which attribute."""

    def __init__(self, *numbers):
        self.numbers = numbers

    def __reduce__(self):
        return Opaque, self.numbers


MOMENT = datetime.datetime(2024, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("UTC"))
VALUES = [
    *(argparse.Namespace(rate=0.1), types.SimpleNamespace(rate=0.1), Config(0.1, Stage.FIT)),
    *(Point(1, 2), Settings(a=[1]), torch.__version__, pathlib.Path("a/b"), uuid.UUID(int=5)),
    *(MOMENT, MOMENT.date(), MOMENT.astimezone(datetime.UTC).timetz(), datetime.timedelta(1)),
    *(decimal.Decimal("0.1"), fractions.Fraction(1, 3), 1j, range(3), slice(1, None), b"\xff", b""),
    *(bytearray(b"a"), {1}, frozenset({2}), collections.deque([1], 3), collections.Counter("aa")),
    *(collections.defaultdict(list, a=[1]), {Stage.FIT: (1, None)}, torch.Size([2]), torch.half),
    *(Box([1]), Box({"a": 1}), Box(None), Box(Point(1, 2))),
    *(torch.device("cpu"), np.float32(2), np.str_("é"), np.datetime64("2024-01"), np.dtype(">i2")),
]
ARRAYS = [
    *(np.arange(6).reshape(2, 3).T, np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)),
    *(np.array(["a", "bc"]), np.ones(2, [("a", "<i2"), ("b", "<f4", (2,))]), np.zeros((0, 2))),
    np.ones(2, ml_dtypes.bfloat16),
]


def imported(value, url, *flags, **options):
    torch.save(value, path := url.with_suffix(".pt"), **options)
    return run("import", path, url, *flags)


def assert_equal_values(found):
    assert [(type(one), one) for one in found["values"]] == [(type(one), one) for one in VALUES]
    for actual, expected in zip(found["arrays"], ARRAYS, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_ordinary_values_are_kept_and_survive_a_restore(protocol, zipped, tmp_path):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    state = {"values": VALUES, "arrays": ARRAYS, "sparse": torch.eye(2).to_sparse()}
    assert imported(state, tmp_path / "first", **options)["left_out"] == []
    run("restore", tmp_path / "first", "-o", tmp_path / "out.pt")
    run("import", tmp_path / "out.pt", tmp_path / "second")

    assert_equal_values(found := wdcp.load(tmp_path / "second"))
    assert torch.equal(found["sparse"].to_dense(), torch.eye(2))


@pytest.mark.parametrize("protocol", [0, 1, 5])
def test_a_plain_pickle_is_read_too(protocol, tmp_path):
    state = {"values": VALUES, "arrays": ARRAYS, "weight": torch.ones(2)}
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(state, protocol))
    run("import", tmp_path / "old.pkl", tmp_path / "run")

    assert_equal_values(found := wdcp.load(tmp_path / "run"))
    assert_same(found["weight"], state["weight"])


class Tagged(torch.Tensor):
    pass


def test_subclassed_and_quantized_tensors_are_kept(tmp_path):
    tagged, pair = torch.ones(2).as_subclass(Tagged), TwoTensor(torch.ones(2), torch.zeros(2))
    tagged.tag = "mine"
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    imported({"tagged": tagged, "pair": pair, "quantized": quantized}, tmp_path / "run")

    found = wdcp.load(tmp_path / "run")["model"]
    assert (type(found["tagged"]), found["tagged"].tag) == (Tagged, "mine")
    assert (type(found["pair"]), found["pair"].b.tolist()) == (TwoTensor, [0, 0])
    assert torch.equal(found["quantized"], quantized)


def test_generators_go_on_where_they_were(tmp_path):
    def draw(python, new, old, engine, tensor):
        numbers = python.random(), new.random(), old.randn(), engine.random_raw()
        return *numbers, torch.rand(1, generator=tensor).item()

    numpy = np.random.default_rng(1), np.random.RandomState(2), np.random.Philox(3)
    draw(*(saved := [random.Random(0), *numpy, torch.Generator().manual_seed(4)]))
    imported({"generators": saved}, tmp_path / "run")

    assert draw(*wdcp.load(tmp_path / "run")["generators"]) == draw(*saved)


def test_what_is_not_data_is_named_and_never_run(tmp_path, caplog):
    trap, loop = Touch(tmp_path / "ran"), argparse.Namespace(rate=0.1)
    loop.owner = loop
    settings = {"layer": nn.ReLU, "hooks": [trap, 1], "make": functools.partial(max, 1)}
    state = {"settings": settings | {nn.ReLU: 1}, "loop": loop, "meta": torch.ones(1).to("meta")}
    result = imported(state, tmp_path / "run")

    names = ["settings.layer", "settings.hooks.0", "settings.make", "settings.*", "loop.owner"]
    assert result["left_out"] == [*names, "meta"]
    assert "'settings.layer' (the class or function torch.nn.modules.activation.ReLU" in caplog.text
    kept = {"settings": {"hooks": [None, 1]}, "loop": argparse.Namespace(rate=0.1)}
    assert wdcp.load(tmp_path / "run") == kept

    dcp.save({"w": torch.ones(1), "x": trap}, checkpoint_id=tmp_path / "dcp")
    assert run("import", tmp_path / "dcp", tmp_path / "other")["left_out"] == ["model.x"]
    assert not (tmp_path / "ran").exists()


def test_a_class_is_not_imported_because_a_file_names_it(tmp_path, monkeypatch):
    (tmp_path / "old_project.py").write_text("class Args: pass")
    monkeypatch.syspath_prepend(tmp_path)
    args = __import__("old_project").Args()
    args.rate = 0.1
    torch.save({"args": args}, tmp_path / "old.pt")
    del sys.modules["old_project"]
    run("import", tmp_path / "old.pt", tmp_path / "run")

    assert wdcp.load(tmp_path / "run") == {"args": {"rate": 0.1}}
    assert "old_project" not in sys.modules


def test_allow_pickle_keeps_any_object(tmp_path):
    state = {"epoch": 1, "opaque": Opaque(1, 2)}
    assert imported(state, tmp_path / "safe")["left_out"] == ["opaque"]
    assert imported(state, tmp_path / "trusted", "--allow-pickle")["left_out"] == []
    assert wdcp.load(tmp_path / "trusted", allow_pickle=True)["opaque"].numbers == (1, 2)


@pytest.mark.parametrize("flags", [[], ["--allow-pickle"]])
def test_a_module_that_was_saved_whole_becomes_its_state_dict(flags, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.BatchNorm1d(2))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    imported(model, tmp_path / "run", *flags)

    assert_same(dict(wdcp.load(tmp_path / "run")["model"]), dict(model.state_dict()))


@pytest.mark.parametrize("flags", [[], ["--allow-pickle"]])
def test_an_optimizer_and_a_scheduler_that_were_saved_whole_train_on(flags, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        model[0].bias.requires_grad_(False)
        optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::-1]])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()
        scheduler.step()
        return dict(model.state_dict()), optimizer.state_dict(), scheduler.state_dict()

    saved, live = build(), build()
    train(**saved)
    assert imported(saved, tmp_path / "run", *flags)["left_out"] == []
    with wdcp.Checkpointer(tmp_path / "run", live) as checkpoints:
        checkpoints.resume()

    assert_same(train(**live), train(**saved))


def test_what_a_pickle_does_not_describe_is_named_or_kept_with_allow_pickle(tmp_path, caplog):
    state = {"slotted": Slotted(0.1), "nested": Box((1,)), "number": Box(3)}
    assert imported(state, tmp_path / "safe")["left_out"] == ["nested"]
    with wdcp.Checkpointer(tmp_path / "safe", live := {"number": Box(0)}) as checkpoints:
        checkpoints.resume()
    assert repr(live["number"]) == "Box(item=3)"
    assert live["slotted"] == Slotted(0.1)
    assert "plain data" not in caplog.text

    imported(state, tmp_path / "trusted", "--allow-pickle")
    assert repr(wdcp.load(tmp_path / "trusted", allow_pickle=True)) == repr(state)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("flags", [[], ["--allow-pickle"]])
def test_the_environment_may_force_weights_only_loads(flags, zipped, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    options = {"_use_new_zipfile_serialization": zipped}
    state = {"weight": torch.ones(2), "array": np.arange(3), "best": np.float64(1), "epoch": 2}
    if torch.__version__ >= "2.6":
        imported(state, tmp_path / "run", *flags, **options)
        assert_same(wdcp.load(tmp_path / "run"), state)
        refusal = "while TORCH_FORCE_WEIGHTS_ONLY_LOAD is set"
    else:
        refusal = "Upgrade torch, or unset that variable"

    with pytest.raises(wdcp.UsageError, match=refusal):
        imported({"trap": Touch(tmp_path / "ran")}, tmp_path / "other", *flags, **options)
    assert not (tmp_path / "ran").exists()


class Versioned(nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
def test_modules_learn_the_version_that_saved_them(wrap, tmp_path):
    saved, live = wrap(nn.Sequential(Versioned(2, 2))), {"model": nn.Sequential(Versioned(2, 2))}
    imported({"model": saved.state_dict(), "unused": saved.state_dict()}, tmp_path / "run")
    with wdcp.Checkpointer(tmp_path / "run", live) as checkpoints:
        checkpoints.resume()

    assert live["model"][0].loaded_version == 3
    assert live["unused"]._metadata == saved.state_dict()._metadata


def test_skip_takes_names_and_patterns(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict()
    state = {"model": model, "opaque": Opaque(1, 2), "step": 4}
    flags = ["--skip", "model.1", "--skip", "*.bias", "--skip", "opaque"]

    assert imported(state, tmp_path / "run", *flags)["left_out"] == []
    assert list(wdcp.load(tmp_path / "run")["model"]) == ["0.weight"]
    with pytest.raises(wdcp.UsageError, match=r"'modle'.*entries are 'model'"):
        imported(state, tmp_path / "typo", "--skip", "modle")


def test_a_step_may_be_any_whole_number(tmp_path, caplog):
    steps = [torch.tensor(7), torch.tensor([7.0]), np.int32(7), np.array(7), 7.0, 7.5]
    found = [imported({"a": {}, "step": one}, tmp_path / str(at)) for at, one in enumerate(steps)]

    assert [one["step"] for one in found] == [7, 7, 7, 7, 7, 0]
    assert caplog.text.count("not a whole number") == 1


def test_npz_and_safetensors_are_known_by_their_content(tmp_path):
    with (tmp_path / "arrays.dat").open("wb") as file:
        np.savez_compressed(file, weight=np.ones(2), step=3, settings={"rate": 0.1})
    result = run("import", tmp_path / "arrays.dat", tmp_path / "a")
    assert (result["step"], result["left_out"]) == (3, ["model.settings"])
    assert_same(wdcp.load(tmp_path / "a")["model"]["weight"], np.ones(2))
    run("import", tmp_path / "arrays.dat", tmp_path / "b", "--allow-pickle")
    assert wdcp.load(tmp_path / "b")["settings"] == {"rate": 0.1}

    weights = {"weight": torch.ones(2), "step": torch.tensor(5)}
    safetensors.torch.save_file(weights, tmp_path / "weights.bin")
    assert run("import", tmp_path / "weights.bin", tmp_path / "c")["step"] == 5
    assert_same(wdcp.load(tmp_path / "c")["model"]["weight"], weights["weight"])


def zip_of(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, b"")


def tar_of(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("model_weights.ckpt"))


OTHER_FORMATS = {
    "TorchScript": lambda path: zip_of(path, "m/data.pkl", "m/constants.pkl"),
    "Keras": lambda path: zip_of(path, "config.json", "model.weights.h5"),
    "zip archive": lambda path: zip_of(path, "policy.pth"),
    "tar archive": tar_of,
    "gzip": lambda path: path.write_bytes(gzip.compress(b"weights")),
    "HDF5": lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"),
    "GGUF": lambda path: path.write_bytes(b"GGUF\x03\0\0\0"),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "Orbax": lambda path: (path.mkdir(), (path / "_CHECKPOINT_METADATA").touch()),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_another_format_is_named(name, folder, tmp_path):
    OTHER_FORMATS[name](tmp_path / "model.pt")

    with pytest.raises(wdcp.UsageError, match=f"is an? {name}.*does not import"):
        run("import", tmp_path / "model.pt", folder)
    assert not catalog(folder).number


@pytest.mark.extra
@pytest.mark.parametrize("kind", ["dict", "namespace", "omegaconf"])
def test_a_lightning_checkpoint_keeps_its_names_and_hyperparameters(kind, tmp_path):
    import lightning
    from omegaconf import OmegaConf

    class Model(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters(settings)
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    plain = {"rate": 0.1, "again": "${rate}", "net": {"sizes": [1, {"a": None}], "todo": "???"}}
    forms = {"dict": plain, "namespace": argparse.Namespace(**plain)}
    batches = torch.utils.data.DataLoader(torch.ones(2, 2))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=2, default_root_dir=tmp_path, accelerator="cpu", **quiet)
    trainer.fit(Model(forms.get(kind) or OmegaConf.create(plain)), batches)
    (path,) = tmp_path.glob("checkpoints/*.ckpt")
    result = run("import", path, tmp_path / "run")

    expected, found = torch.load(path, weights_only=False), wdcp.load(tmp_path / "run")
    assert result["step"] == 2
    assert result["left_out"] == (["hparams_type"] if kind == "omegaconf" else [])
    assert [*found] == [name for name in expected if name not in result["left_out"]]
    assert type(found["hyper_parameters"]) is type(expected["hyper_parameters"])
    assert found["hyper_parameters"] == expected["hyper_parameters"]
    assert_same(found["optimizer_states"], expected["optimizer_states"])
