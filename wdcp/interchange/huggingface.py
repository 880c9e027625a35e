"""The folders that Transformers and PEFT write."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from wdcp.errors import UsageError
from wdcp.interchange import torch_files, weights
from wdcp.interchange.imported import Imported

TRAINER_STATE = "trainer_state.json"
CONFIG = "config.json"

logger = logging.getLogger("wdcp")


def read_trainer(folder: Path, weights_file: Path) -> Imported:
    for name in ("optimizer.pt", "scheduler.pt"):
        if not (folder / name).is_file():
            raise UsageError(
                f"{folder} has no {name}, so training could not go on as it was. To take the "
                f"weights alone, import {weights_file}."
            )
    trainer = weights.read_json(folder / TRAINER_STATE, dict[str, Any])
    if type(step := trainer.get("global_step")) is not int or step < 0:
        raise UsageError(f"{folder / TRAINER_STATE} has no global_step. Is it a Trainer's?")
    state = {entry_for(weights_file): with_ties(weights.read(weights_file).value, weights_file)}
    for entry in ("optimizer", "scheduler", "scaler"):
        if (path := folder / f"{entry}.pt").is_file():
            state[entry] = torch_files.load(path, path)
    return Imported(state | {"trainer": trainer}, step, _random_states(folder))


def entry_for(weights_file: Path) -> str:
    return "adapter" if weights_file.name.startswith("adapter_model.") else "model"


def with_ties(saved: Any, weights_file: Path) -> Any:
    """Transformers leaves tied names out, and its class for the model says which they are."""
    path = weights_file.with_name(CONFIG)
    if entry_for(weights_file) != "model" or not path.is_file() or not isinstance(saved, dict):
        return saved
    for target, source in _ties(weights.read_json(path, dict[str, Any])).items():
        # Other rules are patterns, which only a live model can expand. A resume does that.
        if source in saved and re.fullmatch(r"[\w.]+", target):
            saved.setdefault(target, saved[source])
    return saved


def _ties(config: dict[str, Any]) -> dict[str, str]:
    if config.get("tie_word_embeddings") is False:
        return {}
    try:
        import transformers

        kind = getattr(transformers, config["architectures"][0])
        tied = config.get("tie_word_embeddings") or kind.config_class.tie_word_embeddings
        return dict(kind._tied_weights_keys) if tied else {}
    except (ImportError, AttributeError, LookupError, TypeError, ValueError):
        return {}  # Not a model that this installation knows.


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
