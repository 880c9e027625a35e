"""Checking that Lightning still has every private name that this package uses."""

from types import SimpleNamespace

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.utilities import CombinedLoader

from wdcp import UsageError
from wdcp.integrations._patching import missing
from wdcp.integrations.lightning._entries import logger
from wdcp.integrations.lightning._weight_callbacks import ORIGINALS

# No public hook can set the step and epoch, so every resume needs these of `trainer.fit_loop`.
REQUIRED = "state_dict", "load_state_dict", "on_iteration_done", "epoch_loop.val_loop"
# The names that `ExactFit` uses, by the object that has them.
FOR_EXACT_RESUME = {
    "lightning.pytorch.loops.fit_loop": "RestartStage.RESTARTED_MID_EPOCH",
    "trainer": "_logger_connector._first_loop_iter",
    "trainer.fit_loop": "run setup_data on_advance_start on_advance_end _restart_stage"
    " _data_fetcher _combined_loader _should_reload_train_dl epoch_progress.current.processed",
    "trainer.fit_loop.epoch_loop": "on_run_start on_advance_end done restarting"
    " _num_ready_batches_reached _results.update_metrics val_loop.setup_data"
    " val_loop._data_fetcher val_loop._combined_loader",
    "fetcher": "fetched length batches iterator _start_profiler _stop_profiler"
    " combined_loader._load_state_dicts combined_loader._iterator.iterators",
    "iter_fetcher": "iterator_wrapper",
    "result": "is_tensor has_reset meta.on_epoch _update_count",
}


def check_private_names(trainer: Trainer) -> bool:
    """Return whether a resume can be exact. Warn if it cannot, and raise if none can work."""
    if absent := missing(trainer, *(f"fit_loop.{name}" for name in REQUIRED)):
        raise UsageError(
            f"Lightning {lightning.__version__} lacks {absent[0]}, so wdcp cannot restore its step "
            "and epoch. Install Lightning 2.6, or use Lightning's own checkpoints."
        )
    for callback in trainer.callbacks:
        if isinstance(callback, ModelPruning) and missing(callback, ORIGINALS):
            logger.warning(
                f"ModelPruning no longer has {ORIGINALS}, so after a resume a lottery ticket "
                "resets to other weights. For an exact resume, install Lightning 2.6."
            )
    paths = [f"{one}.{name}" for one, names in FOR_EXACT_RESUME.items() for name in names.split()]
    try:
        absent = missing(_owners(trainer), *paths)
    except (AttributeError, TypeError, ValueError) as error:
        absent = [str(error)]
    if absent and trainer.is_global_zero:
        logger.warning(
            f"Lightning {lightning.__version__} has changed private names that wdcp uses: {absent}."
            " Weights, optimizers, schedulers, step and epoch are still saved, but a resume is not"
            " exact: it starts its epoch again, with another data order and without the running"
            " metrics. For an exact resume, install Lightning 2.6."
        )
    return not absent


def _owners(trainer: Trainer) -> SimpleNamespace:
    """Return the objects to check, with samples of those that exist only during training."""
    owners = SimpleNamespace(lightning=lightning, trainer=trainer)
    owners.fetcher = lightning.pytorch.loops.fetchers._PrefetchDataFetcher()
    owners.iter_fetcher = lightning.pytorch.loops.fetchers._DataLoaderIterDataFetcher()
    for fetcher in owners.fetcher, owners.iter_fetcher:
        fetcher.setup(CombinedLoader(range(1), "max_size_cycle"))
        iter(fetcher)
    results = type(trainer.fit_loop.epoch_loop._results)(training=True)
    results.log("training_step", "loss", torch.zeros(()), on_step=True, on_epoch=False)
    (owners.result,) = results.values()
    return owners
