import json
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import wdcp
from tests.helpers import assert_same, catalog, files, replays, saved_form, verified
from tests.interchange.helpers import every_kind, run, run_without_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def job(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[3].weight = model[2].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for step in steps:
        state["optimizer"].zero_grad()
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def read_folder(folder):
    shards = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def read_dcp(folder):
    dcp_to_torch_save(folder, folder.with_name("converted.pt"))
    return torch.load(folder.with_name("converted.pt"))


def save_shards(tensors, folder, **options):
    folder.mkdir()
    save_torch_state_dict(tensors, folder, max_shard_size=1000, **options)
    assert len([*folder.glob("*-of-*")]) > 1


def save_old_shards(tensors, folder):
    folder.mkdir()
    places = {
        name: f"pytorch_model-0000{1 + at % 2}-of-00002.bin" for at, name in enumerate(tensors)
    }
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def save_legacy(tensors, path):
    del tensors["float8_e4m3fn"]
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


FORMATS = {
    "pt": (".pt", torch.save, [], torch.load),
    "legacy": (".pt", save_legacy, [], torch.load),
    "safetensors": (".safetensors", safetensors.torch.save_file, [], safetensors.torch.load_file),
    "shards": ("", save_shards, ["--max-shard-size", "1kB"], read_folder),
    "old shards": ("", save_old_shards, [], read_folder),
    "dcp": ("", lambda one, path: dcp.save(one, checkpoint_id=path), ["--format", "dcp"], read_dcp),
}


@pytest.mark.parametrize("name", FORMATS)
def test_import_and_then_restore_returns_the_same_bits(name, folder, tmp_path):
    suffix, save, flags, read = FORMATS[name]
    weights, source, output = every_kind(), tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    save(weights, source)

    assert run("import", source, folder, "--step", 7)["entries"] == ["model"]
    run("restore", folder, "--only", "model", "-o", output, *flags)

    assert replays(folder) == {7: 0}
    assert_same(dict(read(output)), weights)


def as_pt(state, path):
    torch.save(saved_form(state) | {"step": 3}, path)


def with_wrappers(state, path):
    wrapped = nn.DataParallel(torch.compile(state["model"], backend="eager"), device_ids=[])
    assert "module._orig_mod.0.weight" in wrapped.state_dict()
    as_pt(state | {"model": wrapped}, path)


def as_dcp(state, path):
    dcp.save(saved_form(state) | {"step": 3}, checkpoint_id=path)


def as_dcp_by_name(state, path):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    assert "0.weight" in optimizer["state"]
    as_dcp(state | {"model": model, "optimizer": optimizer}, path)


@pytest.mark.parametrize("save", [as_pt, with_wrappers, as_dcp, as_dcp_by_name])
def test_a_project_moves_over_and_equals_the_unbroken_run(save, folder, tmp_path):
    save(train(job(0), range(3)), tmp_path / "old")
    run("import", tmp_path / "old", folder)

    state = job(1)
    with wdcp.Checkpointer(folder, state) as checkpoints:
        for step in checkpoints.steps(6):
            train(state, [step])

    assert_same(saved_form(state), saved_form(train(job(0), range(6))) | {"step": 3})
    assert replays(folder) == {3: 0, 4: 1, 5: 2, 6: 3}
    assert not verified(folder).damaged


def test_tied_names_that_safetensors_left_out_are_filled_and_no_others(folder, tmp_path):
    saved, live = job(0)["model"], job(1)["model"]
    safetensors.torch.save_model(saved, tmp_path / "tied.safetensors")
    run("import", tmp_path / "tied.safetensors", folder)
    assert len(wdcp.load(folder)["model"]) == len(saved.state_dict()) - 1

    wdcp.load(folder, into={"model": live})
    assert_same(live.state_dict(), saved.state_dict())
    live[3].weight = nn.Parameter(torch.zeros(8, 8))
    with pytest.raises(wdcp.MismatchError, match=r"3\.weight: in the model, but was not saved"):
        wdcp.load(folder, into={"model": live})


def test_a_model_whose_own_child_is_called_module_keeps_it(folder, tmp_path):
    saved, live = (nn.Sequential(OrderedDict(module=nn.Linear(2, 2))) for _ in range(2))
    torch.save(saved.state_dict(), tmp_path / "ema.pt")
    run("import", tmp_path / "ema.pt", folder)

    wdcp.load(folder, into={"model": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_a_resume_leaves_random_states_alone(on_disk, tmp_path):
    state = {"mean": np.arange(3.0), "best": np.float64(0.5), "global_step": 9}
    torch.save(state, tmp_path / "old.pt")
    run("import", (tmp_path / "old.pt").as_uri(), on_disk.url)

    drawn = [torch.rand(1).item(), np.random.rand(), random.random()]
    with wdcp.Checkpointer(on_disk.url, live := {}) as checkpoints:
        assert checkpoints.resume() == 9
    assert_same(live, state)
    assert not {torch.rand(1).item(), np.random.rand(), random.random()} & {*drawn}


def test_safetensors_and_copies_need_no_torch(tmp_path):
    save_shards(weights := every_kind(), tmp_path / "in")
    run_without_torch(
        ["import", tmp_path / "in", tmp_path / "a"],
        ["copy", tmp_path / "a", tmp_path / "b"],
        ["restore", tmp_path / "b", "-o", tmp_path / "out"],
        ["restore", tmp_path / "b", "-o", tmp_path / "short", "--dtype", "bfloat16"],
    )

    assert_same(read_folder(tmp_path / "out"), weights)
    assert_same(read_folder(tmp_path / "short")["läng.weight"], weights["läng.weight"].bfloat16())


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def spoil(how, source):
    weights = {"a": torch.ones(300), "b": torch.ones(300)}
    trap = Touch(source.with_name("ran"))
    if how in ("code", "list", "cut pt"):
        values = {"code": {"x": trap}, "list": [1]}
        torch.save(values.get(how, weights), source)
    elif how.startswith("dcp"):
        dcp.save(weights | {"x": 1}, checkpoint_id=source)
    elif how != "missing":
        save_shards(weights, source)
    shard = source / "model-00002-of-00002.safetensors"
    if how == "dcp metadata":
        (source / ".metadata").write_bytes(pickle.dumps(trap))
    elif how in ("dcp shard", "lost shard"):
        (shard if how == "lost shard" else source / "__0_0.distcp").unlink()
    elif how in ("cut pt", "cut shard", "empty shard"):
        path = source if how == "cut pt" else shard
        path.write_bytes(b"" if how == "empty shard" else path.read_bytes()[:-40])
    elif how == "swapped shard":
        safetensors.torch.save_file({"c": torch.ones(1)}, shard)
    return shard if how == "one shard" else source


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("missing", "No such file"),
        ("code", "could run any code"),
        ("list", "holds a list"),
        ("cut pt", "copied in full"),
        ("dcp metadata", "could run any code"),
        ("dcp shard", "__0_0.distcp: No such file"),
        ("lost shard", "Copy every shard"),
        ("cut shard", "should hold 1,200"),
        ("empty shard", "copied in full"),
        ("swapped shard", "disagree on 'b'"),
        ("one shard", "one shard of 2"),
    ],
)
def test_a_bad_source_runs_nothing_and_starts_no_run(how, message, folder, tmp_path):
    source = spoil(how, tmp_path / "source")

    with pytest.raises(wdcp.UsageError, match=message):
        run("import", source, folder)
    assert not (tmp_path / "ran").exists()
    assert not catalog(folder).number


def test_a_run_that_has_checkpoints_is_left_as_it_is(folder, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "w.pt")
    run("import", tmp_path / "w.pt", folder, "--step", 5)
    before = files(folder)

    with pytest.raises(wdcp.ConflictError, match="up to step 5"):
        run("import", tmp_path / "w.pt", folder, "--step", 6)
    with pytest.raises(wdcp.UsageError, match="wdcp copy"):
        run("import", folder, tmp_path / "other")
    assert files(folder) == before


def test_a_source_is_a_local_path_however_it_is_written(folder, tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "a b.pt")
    with pytest.raises(wdcp.UsageError, match="download it first"):
        run("import", "memory://bucket/last.pt", folder)
    assert run("import", f"file://localhost{tmp_path}/a%20b.pt", folder)["entries"] == ["model"]
