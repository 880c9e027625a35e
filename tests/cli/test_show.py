import numpy as np
import pytest

import wdcp
from tests.cli.helpers import by_name, printed, save_each
from tests.helpers import files, tiny
from tests.interchange.helpers import run
from tests.repository.runs import state_at


def test_show_gives_tensors_sizes_and_the_chain(on_disk):
    training = tiny("frozen")
    training.state["tied"] = training.model.head.weight
    with wdcp.Checkpointer(on_disk.url, training.state, window=2, keep_older=0) as checkpoints:
        for _ in checkpoints.steps(5):
            checkpoints.report(loss=training.step())

    shown = run("show", on_disk.url)

    assert shown.items() >= run("list", on_disk.url)[-1].items()
    tensors, held = by_name(shown), files(on_disk.files)
    for name, tensor in training.model.state_dict().items():
        one = tensors[f"model.{name}"]
        assert (one["dtype"], one["shape"], one["bytes"]) == (
            "float32",
            [*tensor.shape],
            tensor.nbytes,
        )
        assert bool(one["stored_bytes"]) == name.startswith("head.")
    assert (tensors["tied"]["tied_to"], tensors["tied"]["stored_bytes"]) == ("model.head.weight", 0)
    assert tensors["optimizer.state.0.exp_avg"]["weight"] == "model.head.weight"
    entries = {row["name"]: row for row in shown["entries"]}
    assert list(entries) == list(training.state)
    assert entries["model"]["bytes"] == sum(tensor.nbytes for tensor in training.model.parameters())
    assert 0.8 < sum(row["stored_bytes"] for row in entries.values()) / shown["stored_bytes"] < 1
    assert [row["step"] for row in shown["chain"]] == [None, None, None, 4, 5]
    assert [row["kind"] for row in shown["chain"]] == ["base", *["delta"] * 4]
    assert all(row["bytes"] == len(held[row["files"][0]]) for row in shown["chain"])
    assert "Restoring it replays 3 deltas.\nloss=" in printed("show", on_disk.url, "--step", 4)


def test_a_base_names_the_older_file_that_it_points_into(folder):
    save_each(folder, state_at(1), state_at(2), max_replay=0)

    shown = run("show", folder)

    assert [row["kind"] for row in shown["chain"]] == ["unchanged chunks", "base"]
    assert shown["chain"][0]["files"] == run("show", folder, "--step", 1)["chain"][0]["files"]
    assert by_name(shown)["frozen"]["stored_bytes"] == 0


def test_any_state_can_be_shown_and_names_stay_text(folder):
    save_each(folder, {}, {"[red]\x1b": np.zeros((0, 3)), "epoch": 4})

    assert run("show", folder, "--id", 1)["tensors"] == []
    assert "Step 1 is a base" in printed("show", folder, "--step", 1)
    assert "[red]\\x1b" in printed("show", folder)
    with pytest.raises(wdcp.MissingStepError, match="steps 1-2"):
        run("show", folder, "--step", 3)
