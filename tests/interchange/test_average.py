"""`wdcp restore --average`."""

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import wdcp
from tests.cli.helpers import printed, save_each
from tests.forks import launch
from tests.helpers import assert_same, catalog, saved_form, tiny
from tests.interchange.helpers import bytes_read, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with bases at steps 1 and 6, and the weights after each of its 8 steps."""
    url, job, saved = tmp_path_factory.mktemp("trained"), tiny(), {}
    with wdcp.Checkpointer(url, job.state, max_replay=4) as checkpoints:
        for step in checkpoints.steps(8):
            job.step()
            saved[step + 1] = saved_form(job.state)["model"]
    return url, saved


def mean(saved, steps, dtype=torch.float32):
    return {
        name: (sum(saved[step][name].double() for step in steps) / len(steps)).to(dtype)
        for name in saved[steps[-1]]
    }


def averaged(url, count, output, *flags):
    run("restore", url, "--average", count, "-o", output, "--force", *flags)
    return dict(torch.load(output))


def test_every_format_gets_the_mean_of_the_weights_across_a_base(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, expected = trained[0], mean(trained[1], [4, 5, 6, 7])
    for output in (["a.pt"], ["a.safetensors"], ["folder"], ["dcp", "--format", "dcp"]):
        result = run("restore", url, "--average", 4, "--step", 7, "-o", *output)
        assert (result["step"], result["averaged"], result["replay"]) == (7, [4, 5, 6, 7], 5)

    assert_same(dict(torch.load("a.pt")), expected)
    assert_same(safetensors.torch.load_file("a.safetensors"), expected)
    assert_same(safetensors.torch.load_file("folder/model.safetensors"), expected)
    with safetensors.safe_open("a.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "step": "7", "averaged": "4,5,6,7"}
    loaded = {name: torch.zeros_like(one) for name, one in expected.items()}
    dcp.load(loaded, checkpoint_id="dcp")
    assert_same(loaded, expected)


def test_the_text_and_the_dry_run_name_the_steps(trained, tmp_path):
    arguments = "restore", trained[0], "--average", 4

    assert "model of the mean of steps 5-8 to" in printed(*arguments, "-o", tmp_path / "a.pt")
    assert "The mean of steps 5-8 is 2 bases and 6 deltas" in printed(*arguments, "--dry-run")


def test_the_chain_is_replayed_once(trained, tmp_path):
    stored = sum(part.size for part in catalog(trained[0]).parts.values())
    with bytes_read() as sizes:
        weights = averaged(trained[0], 8, tmp_path / "a.pt", "--dtype", "bf16")

    assert 0.9 * stored < sum(sizes) < 1.05 * stored
    assert_same(weights, mean(trained[1], range(1, 9), torch.bfloat16))


def test_the_sum_neither_rounds_nor_overflows_and_a_cast_keeps_its_precision(folder, tmp_path):
    def weights(short, wide):
        return {
            "short": torch.tensor([short], dtype=torch.bfloat16),
            "half": torch.tensor([60000.0], dtype=torch.float16),
            "wide": torch.tensor([wide, -0.0, 0.1, -torch.inf]),
            "complex": torch.tensor([short * 1j]),
        }

    columns = [(256.0, 2.0**30), (1.0, 4.0), (1.0, -(2.0**30)), (1.0, 0.0)]
    save_each(folder, *({"model": weights(*column)} for column in columns))

    expected = weights(64.75, 1.0)
    assert_same(averaged(folder, 4, tmp_path / "a.pt"), expected)
    assert averaged(folder, 4, tmp_path / "a.pt", "--dtype", "fp32")["short"].item() == 64.75


def test_what_is_not_a_float_comes_from_the_newest_step(folder, tmp_path, caplog):
    def state(step):
        return {
            "weight": torch.tensor([2.0 * step]),
            "count": torch.arange(step),
            "mask": torch.tensor([step == 2]),
            "adam": {"step": torch.tensor(float(step))},
            "frozen": torch.ones(2).to(torch.float8_e4m3fn),
            "narrow": torch.tensor([float(step)]).to(torch.float8_e4m3fn),
            "rate": 0.1 * step,
        }

    save_each(folder, state(1), state(2))

    assert_same(averaged(folder, 2, tmp_path / "a.pt"), state(2) | {"weight": torch.tensor([3.0])})
    assert "such as 'narrow' are not averaged" in caplog.text


def test_steps_that_a_rollback_abandoned_do_not_count(folder, tmp_path):
    save_each(folder, *({"w": torch.tensor([step])} for step in (1.0, 2.0, 9.0)))
    wdcp.rollback(folder, 2)

    assert averaged(folder, 2, tmp_path / "a.pt")["w"].item() == 1.5
    with pytest.raises(wdcp.UsageError, match="Step 3 was abandoned"):
        averaged(folder, 2, tmp_path / "a.pt", "--step", 3)


def _save_shards(url):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    mesh, state = init_device_mesh("cpu", (2,)), {}
    with wdcp.Checkpointer(url, state) as checkpoints:
        for step in (1, 2, 3):
            whole = torch.arange(12.0).reshape(3, 4) * step
            state["sharded"] = distribute_tensor(whole, mesh, [Shard(1)])
            state["own"] = torch.tensor([10.0 * rank + step])
            checkpoints.save(step)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_shards_are_averaged_whole_with_one_ranks_own_tensors(folder, tmp_path):
    assert launch(_save_shards, folder, ranks=2) == [0, 0]

    assert_same(
        averaged(folder, 3, tmp_path / "a.pt", "--rank", 1),
        {"sharded": torch.arange(12.0).reshape(3, 4) * 2, "own": torch.tensor([12.0])},
    )


def test_approximate_steps_are_marked_or_left_out(folder, tmp_path):
    job = tiny()
    with wdcp.Checkpointer(folder, job.state, tolerance=0.25) as checkpoints:
        for _ in checkpoints.steps(3):
            job.step()
    arguments = "restore", folder, "--average", 2, "-o", tmp_path / "out", "--force"

    for flags, expected in [((), ([2, 3], False)), (("--exact",), ([1, 3], True))]:
        result = run(*arguments, *flags)
        assert (result["averaged"], result["exact"]) == expected


ONES = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("second", "flags", "message"),
    [
        (ONES, "--average 3", "holds only steps 1-2. Give --average 2 or fewer"),
        (ONES, "--average 2 --step 1", "up to step 1, the run holds only step 1"),
        ({"w": torch.ones(3)}, "--average 2", r"\[2\] at step 1 and float32\[3\] at step 2"),
        ({"w": torch.ones(2).half()}, "--average 2", r"and float16\[2\] at step 2"),
        (ONES | {"v": torch.ones(1)}, "--average 2", "'v' is absent at step 1"),
        (ONES | {"v": torch.ones(1)}, "--average 2 --only v", "Cannot average step 1. Nothing"),
        ({"n": torch.arange(2)}, "--average 1", "no floating-point tensor"),
        (
            {"w": torch.tensor([1, torch.nan], requires_grad=True)},
            "--average 2",
            "NaN or infinity at step 2",
        ),
    ],
)
def test_a_mean_that_cannot_be_taken_is_explained(second, flags, message, folder, tmp_path):
    save_each(folder, ONES, second)

    with pytest.raises(wdcp.WdcpError, match=message):
        run("restore", folder, "-o", tmp_path / "a.pt", *flags.split())
    assert [*tmp_path.iterdir()] == [folder]


def test_nan_is_found_in_a_checkpoint_that_was_stored_without_the_check(folder, tmp_path):
    torch.save({"w": torch.tensor([torch.nan])}, tmp_path / "old.pt")
    run("import", tmp_path / "old.pt", folder)

    with pytest.raises(wdcp.UsageError, match=r"Step 0 has NaN in 'model\.w'"):
        averaged(folder, 1, tmp_path / "a.pt")
