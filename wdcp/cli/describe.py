"""Descriptions of checkpoints and tensors that several commands print."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from wdcp.cli.output import finite, iso_time, size
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history.info import CheckpointInfo, checkpoint_info

if TYPE_CHECKING:
    from wdcp.analysis.inventory import Tensor


def checkpoint_json(info: CheckpointInfo) -> dict[str, Any]:
    return asdict(info) | {
        "time": iso_time(info.time.timestamp()),
        "metrics": {name: finite(value) for name, value in info.metrics.items()},
    }


def table_row(catalog: Catalog, checkpoint: Checkpoint, time: Callable[[float], str]) -> list[Any]:
    """The step, kind, replay depth, stored size, ratio, time and notes of a checkpoint."""
    info = checkpoint_info(catalog, checkpoint)
    sizes = size(info.stored_bytes), ratio(info.state_bytes, info.stored_bytes)
    return [info.step, info.kind, info.replay, *sizes, time(checkpoint.time), notes(checkpoint)]


def marks(checkpoint: Checkpoint) -> list[str]:
    found = [f"abandoned (id {checkpoint.id})"] if checkpoint.abandoned else []
    found += ["not finite"] if checkpoint.non_finite else []
    found += [] if checkpoint.exact else [f"approximate ({checkpoint.tolerance:g})"]
    return found + (["pinned"] if checkpoint.pinned else [])


def notes(checkpoint: Checkpoint) -> str:
    metrics = (f"{name}={value:.5g}" for name, value in checkpoint.metrics.items())
    return ", ".join([*marks(checkpoint), *metrics])


def ratio(state_bytes: int, stored_bytes: int) -> str:
    return f"{state_bytes / max(stored_bytes, 1):.1f}x"


def tensor_notes(tensor: "Tensor") -> list[str]:
    found = [f"rank {tensor.rank}"] if tensor.rank else []
    found += [f"tied to {tensor.tied_to}"] if tensor.tied_to else []
    return found + ([f"of {tensor.weight}"] if tensor.weight else [])


def caveat(tolerance: float) -> str:
    return f" It is approximate, at tolerance {tolerance:g}." if tolerance else ""
