"""Hugging Face's `Trainer`, saving to wdcp and resuming from it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from wdcp import Checkpointer, UsageError, protect_workers
from wdcp.integrations._patching import wrapped
from wdcp.integrations.toolkit import split_options
from wdcp.integrations.transformers import _callbacks as callbacks
from wdcp.integrations.transformers._entries import has_adapters

__all__ = ["train"]


def train(
    trainer: Any,
    url: str | os.PathLike[str],
    *,
    skip: str | Iterable[str] = (),
    ignore_keys_for_eval: list[str] | None = None,
    **options: Any,
) -> Any:
    """Call this in place of `trainer.train()`, whose result it returns.

    It resumes from the run at `url` if that has a checkpoint, leaving out the entries in `skip`.
    The options are those of `Checkpointer` and `steps()`. See `docs/transformers.md`.
    """
    _check(trainer, options)
    options.setdefault("frozen", "trust" if has_adapters(trainer.model) else "check")
    options, loop_options = split_options(options)
    skip = [skip] if isinstance(skip, str) else list(skip)
    kind = callbacks.choose()
    state: dict[str, Any] = {}
    with Checkpointer(url, state, **options) as checkpoints, ExitStack() as undo:
        for method in ("get_train_dataloader", "get_eval_dataloader"):
            undo.enter_context(wrapped(trainer, method, _protected_loader))
        callback = kind(trainer, checkpoints, state, skip, loop_options, undo)
        # It runs before the other callbacks, so that they see the resumed state.
        trainer.callback_handler.callbacks.insert(0, callback)
        undo.callback(trainer.remove_callback, callback)
        try:
            if ignore_keys_for_eval is None:
                return trainer.train()  # A subclass's method may take no arguments.
            return trainer.train(ignore_keys_for_eval=ignore_keys_for_eval)
        except callbacks.AlreadyFinishedError:
            return TrainOutput(trainer.state.global_step, 0.0, {})


def _protected_loader(get_loader: Any, *arguments: Any, **options: Any) -> Any:
    return protect_workers(get_loader(*arguments, **options))


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(f"Pass the Trainer first, not a {type(trainer).__name__}.")
    if getattr(trainer, "is_fsdp_xla_enabled", False):
        raise UsageError(
            "wdcp cannot put together what XLA's FSDP shards. Keep to the Trainer's own "
            "checkpoints."
        )
    if trainer.args.auto_find_batch_size:
        raise UsageError(
            "auto_find_batch_size may choose another size after a restart, which would move the "
            "data position. Set per_device_train_batch_size to the size that it finds."
        )
    if "resume_from_checkpoint" in options:
        raise UsageError(
            "train() resumes from its URL by itself. To start from a checkpoint folder, run "
            "`wdcp import FOLDER URL` once, and leave resume_from_checkpoint out."
        )
