"""Handing a `.ckpt` file that `wdcp import` has read to Lightning's own resume."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning
from lightning.pytorch import Trainer

from wdcp import Checkpointer, UsageError
from wdcp.integrations._patching import missing, wrapped

_RESUME_START = "_checkpoint_connector", "resume_start"
# The entries that can be skipped, with their names in the file. It has no counterpart of the rest.
_IN_THE_FILE = {"optimizers": "optimizer_states", "schedulers": "lr_schedulers"}
_NOT_IN_THE_FILE = {"data", "metrics", "layout", "averaging", "pruning", "stopped"}


def is_imported(entries: tuple[str, ...]) -> bool:
    return "state_dict" in entries and "pytorch-lightning_version" in entries


def hand_over(
    trainer: Trainer, checkpoints: Checkpointer, entries: tuple[str, ...], skip: list[str]
) -> ExitStack:
    """Make Lightning load the imported step as if `ckpt_path` named it. Call this in `setup`.

    Closing the result undoes that. It closes itself once Lightning has the checkpoint.
    """
    if absent := missing(trainer, ".".join(_RESUME_START)):
        raise UsageError(
            f"Lightning {lightning.__version__} lacks {absent[0]}, so it cannot resume an imported "
            "checkpoint. Use a new run, and pass the .ckpt file to `fit` as `ckpt_path`."
        )
    if unknown := set(skip) - _IN_THE_FILE.keys() - _NOT_IN_THE_FILE:
        raise UsageError(
            f"Cannot skip {min(unknown)!r} of an imported Lightning checkpoint. Import the file "
            "again, and leave that out with --skip."
        )
    preview = checkpoints.peek(entries)
    checkpoint = dict(preview.state if preview else {})
    checkpoint |= {_IN_THE_FILE[name]: [] for name in skip if name in _IN_THE_FILE}

    def resume_start(start: Callable[..., None], *_: Any, **__: Any) -> None:
        with undo, wrapped(trainer.strategy, "load_checkpoint", lambda *_, **__: checkpoint):
            start("the imported step of the wdcp run")

    undo, (connector, method) = ExitStack(), _RESUME_START
    undo.enter_context(wrapped(getattr(trainer, connector), method, resume_start))
    return undo
