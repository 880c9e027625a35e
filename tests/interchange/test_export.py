import json
import os
import resource
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import wdcp
from tests.helpers import assert_same, catalog, files, saved_form, tiny
from tests.interchange.helpers import bytes_read, every_kind, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LOSSES = [3.0, 1.0, float("nan"), 2.0]
READERS = {".pt": torch.load, ".safetensors": safetensors.torch.load_file}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of four steps, and the state after each."""
    url, job, saved = tmp_path_factory.mktemp("trained"), tiny(), {}
    job.state["extra"] = {"inner": {"table": torch.randn(400, 1000)}, "epoch": 1}
    with wdcp.Checkpointer(url, job.state, keep_best=("loss", "min", 1)) as checkpoints:
        for step in checkpoints.steps(4):
            job.step()
            checkpoints.report(loss=LOSSES[step])
            saved[step + 1] = saved_form(job.state)
    return url, saved


def saved_run(url, state):
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)
    return url


def restored(url, output, *flags):
    run("restore", url, "-o", output, *flags)
    return READERS[output.suffix](output)


@pytest.mark.parametrize("suffix", READERS)
def test_only_model_gives_the_models_own_names_at_the_best_step(trained, suffix, tmp_path):
    url, saved = trained
    weights = restored(url, tmp_path / f"out{suffix}", "--only", "model", "--best")

    assert_same(dict(weights), dict(saved[2]["model"]))


def test_only_takes_patterns_dotted_names_and_several(trained, tmp_path):
    url, state = trained[0], trained[1][4]
    model, output = state["model"], tmp_path / "out.pt"

    def only(*names):
        return restored(url, output, "--force", *(f"--only={name}" for name in names))

    assert_same(only("extra.inner"), state["extra"]["inner"])
    assert_same(only("extra.epoch"), {"extra": {"epoch": 1}})
    assert_same(only("sched*", "extra"), {name: state[name] for name in ("scheduler", "extra")})
    head = {name[5:]: value for name, value in model.items() if name.startswith("head.")}
    assert_same(only("model.head"), head)
    assert {*only("model.head.*")["model"]} == {f"head.{name}" for name in head}
    assert {*only("model.*.bias")["model"]} == {name for name in model if name.endswith(".bias")}
    moments = {at: {"exp_avg": row["exp_avg"]} for at, row in state["optimizer"]["state"].items()}
    assert_same(only("*.exp_avg"), {"optimizer": {"state": moments}})


@pytest.mark.parametrize("suffix", READERS)
def test_only_reads_only_what_it_needs(trained, suffix, tmp_path):
    with bytes_read() as sizes:
        restored(trained[0], tmp_path / f"out{suffix}", "--only", "model.head", "--step", 1)

    base = next(iter(catalog(trained[0]).parts.values()))
    assert 0 < sum(sizes) < base.size / 10


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dtype_rounds_floats_as_torch_does_and_leaves_the_rest(dtype, suffix, folder, tmp_path):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -0.0, torch.inf, torch.nan, 1e-40])
    tensors = every_kind() | {"ties": ties, "long": torch.randn(300_000, dtype=torch.float64)}
    saved_run(folder, {"model": tensors | {"0.step": torch.tensor(4099.0)}})
    found = restored(folder, tmp_path / f"out{suffix}", "--only", "model", "--dtype", dtype)

    assert_same(found.pop("0.step"), torch.tensor(4099.0))
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensor = tensor.to(getattr(torch, dtype))
            assert torch.equal(found[name].isnan(), tensor.isnan()), name
            found[name][tensor.isnan()] = tensor[tensor.isnan()] = 0
        assert_same(found[name], tensor, name)


def test_a_cast_that_overflows_says_so(folder, tmp_path, caplog):
    saved_run(folder, {"large": torch.tensor([1e6]), "mask": torch.tensor([-torch.inf])})
    restored(folder, tmp_path / "out.safetensors", "--dtype", "float16")

    assert "'large' are too large for float16" in caplog.text
    assert "mask" not in caplog.text


def test_numpy_arrays_are_cast_where_the_format_allows(folder, tmp_path):
    saved_run(folder, {"array": np.ones(2)})
    run("restore", folder, "-o", tmp_path / "out.pt", "--dtype", "bfloat16")

    assert_same(torch.load(tmp_path / "out.pt", weights_only=False), {"array": np.ones(2)})
    flat = restored(folder, tmp_path / "out.safetensors", "--dtype", "bfloat16")
    assert_same(flat, {"array": torch.ones(2, dtype=torch.bfloat16)})


def test_shards_hold_the_model_within_their_size_and_replace_older_ones(trained, tmp_path):
    url, output = trained[0], tmp_path / "export"
    run("restore", url, "-o", output, "--max-shard-size", "20KiB")

    index = json.loads((output / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: safetensors.torch.load_file(output / file) for file in {*index.values()}}
    assert_same({name: shards[index[name]][name] for name in index}, dict(trained[1][4]["model"]))
    assert len(index) > len(shards) > 2
    for shard in shards.values():
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= 20 * 1024

    with pytest.raises(wdcp.UsageError, match="--force"):
        run("restore", url, "-o", output)
    run("restore", url, "-o", output, "--force")
    assert [*files(tmp_path)] == ["export/model.safetensors"]


def test_safetensors_are_written_in_bounded_memory(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WDCP_THREADS", "1")
    saved_run(folder, {"model": {"w": torch.arange(2**25, dtype=torch.float32)}})
    tracemalloc.start()
    try:
        written = run("restore", folder, "-o", tmp_path / "out", "--dtype", "bfloat16")["bytes"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert written > 64 << 20
    assert peak < (48 + 32) << 20  # Reading runs up to 32 MiB ahead.


def test_dcp_loads_what_restore_writes(trained, tmp_path):
    run("restore", trained[0], "-o", tmp_path / "out", "--format", "dcp")
    other = tiny(seed=1)
    other.step()
    state = saved_form(other.state)
    dcp.load(state, checkpoint_id=tmp_path / "out")

    assert_same(state, {name: trained[1][4][name] for name in state})


OUTPUTS = [["out.pt"], ["out.safetensors"], ["out"], ["out", "--format", "dcp"]]


@pytest.mark.parametrize("output", OUTPUTS, ids=" ".join)
def test_damage_or_a_full_disk_leaves_the_old_output(trained, output, tmp_path, monkeypatch):
    url = shutil.copytree(trained[0], tmp_path / "run")
    (tmp_path / "outputs").mkdir()
    monkeypatch.chdir(tmp_path / "outputs")
    run("restore", url, "--step", 1, "-o", *output)
    before = os.listdir(), files(tmp_path / "outputs")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(wdcp.StorageError, match="File too large"):
            run("restore", url, "--force", "-o", *output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with (url / "parts" / catalog(url).timeline[-1].parts[0]).open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(wdcp.DamagedError):
        run("restore", url, "--force", "-o", *output)

    assert (os.listdir(), files(tmp_path / "outputs")) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o out.pt --only model --only modle", "matches 'modle'. Its entries are 'model', "),
        ("-o out.safetensors --only scheduler", "no tensor"),
        ("-o out.pt --best --step 1", "not both"),
        ("-o out.pt --format dcp", "writes a folder"),
        ("-o out.pt --max-shard-size 1GB", "for a folder of safetensors"),
        ("-o out --max-shard-size huge", "such as 5GB"),
        ("-o out --config mine", "config.json: No such file"),
        ("-o gpt-1.5b", "-o export/"),
        ("-o s3://bucket/out", "wdcp copy"),
        ("-o mine --force", "notes.txt, which would be lost"),
        ("-o mine/notes.txt/ --force", "is a file"),
        ("-o . --force", "current folder"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(trained, flags, message, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("precious")
    monkeypatch.chdir(tmp_path)

    with pytest.raises(wdcp.WdcpError, match=message):
        run("restore", trained[0], *flags.split())
    assert (os.listdir(), files(tmp_path)) == (["mine"], {"mine/notes.txt": b"precious"})


def test_best_needs_a_rule(folder):
    with pytest.raises(wdcp.MissingStepError, match="without keep_best"):
        run("restore", saved_run(folder, {"a": 1}), "--best", "--dry-run")
