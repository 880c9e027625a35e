"""Reads the checkpoint folders that Transformers and PEFT write."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from wdcp.errors import UsageError
from wdcp.interchange.formats import torch_files, weights
from wdcp.interchange.imported import Imported

TRAINER_STATE = "trainer_state.json"

logger = logging.getLogger("wdcp")


def read_trainer(folder: Path, weights_file: Path, *, allow_pickle: bool) -> Imported:
    for name in ("optimizer.pt", "scheduler.pt"):
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}, so training could not go on as it was. To take the "
                f"weights alone, import {weights_file}."
            )
    trainer = weights.read_json(folder / TRAINER_STATE, dict[str, Any])
    if type(step := trainer.get("global_step")) is not int or step < 0:
        raise UsageError(f"{folder / TRAINER_STATE} has no global_step. Is it a Trainer's?")
    state = {entry_for(weights_file): weights.read(weights_file, allow_pickle=allow_pickle).value}
    if "model" in state:
        state["model"] = _with_live_names(state["model"], folder)
    for entry in ("optimizer", "scheduler", "scaler"):
        if (path := folder / f"{entry}.pt").is_file():
            state[entry] = torch_files.load(path, path, allow_pickle=allow_pickle)
    return Imported(state | {"trainer": trainer}, step, _random_states(folder))


def entry_for(weights_file: Path) -> str:
    return "adapter" if weights_file.name.startswith("adapter_model.") else "model"


def _with_live_names(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Convert to the live model's names. Transformers drops, renames and splits some on saving."""
    try:
        live = _load_pretrained(folder).state_dict()
    except Exception as error:  # Custom code, or no Transformers. The saved names may still fit.
        logger.info("The weights of %s are imported as they were saved (%r).", folder, error)
        return saved
    # `from_pretrained` casts all weights to one dtype, so use the file's where they differ.
    return dict(live) | {
        name: saved[name]
        for name in live.keys() & saved.keys()
        if str(live[name].dtype).rpartition(".")[2] != str(saved[name].dtype).rpartition(".")[2]
    }


def _load_pretrained(folder: Path) -> Any:
    """Load the model with Transformers' own classes, without fetching or running other code."""
    config = weights.read_json(folder / "config.json", dict[str, Any])
    if "quantization_config" in config or "auto_map" in config:
        raise ValueError("it is quantized, or has code of its own")
    import transformers

    model, problems = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder,
        dtype="auto",
        attn_implementation="eager",
        local_files_only=True,
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    if any(problems.values()):
        raise ValueError(problems)
    return model


def _random_states(folder: Path) -> list[dict[str, Any]]:
    count = len([*folder.glob("rng_state_*.pth")])
    paths = [folder / f"rng_state_{rank}.pth" for rank in range(count)]
    paths = paths or [folder / "rng_state.pth"]
    if missing := [path for path in paths if not path.is_file()]:
        logger.warning("%s is missing, so a resume leaves random states as they are.", missing[0])
        return [{}]
    return [_random_state(path) for path in paths]


def _random_state(path: Path) -> dict[str, Any]:
    saved = torch_files.load(path, path)
    try:
        version, words, spare = saved["python"]
        numpy = np.random.RandomState()
        numpy.set_state(saved["numpy"])
        cuda = saved.get("cuda", [])
        return {
            "torch": {"cpu": saved["cpu"], "cuda": cuda if isinstance(cuda, list) else [cuda]},
            "numpy": {
                "python": (version, np.array(words, np.uint32), spare),
                "numpy": numpy.get_state(legacy=False),
            },
        }
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"{path} is not a Trainer's random state ({error!r}). Remove it to go on without."
        ) from error
