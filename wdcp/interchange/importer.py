"""Starting a run from another tool's checkpoint, whose format is found from its path."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError
from wdcp.format import limits
from wdcp.format.catalog import Catalog
from wdcp.format.names import MARKER
from wdcp.interchange.formats import huggingface, weights
from wdcp.interchange.imported import Imported, RawTensor
from wdcp.repository.client import Run
from wdcp.training.adapters import active_adapters, adapter
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.options import as_step
from wdcp.training.save.writer import Writer, check_empty


def import_into(
    run: Run, source: Path, step: int | None, workers: Workers
) -> tuple[Catalog, list[str]]:
    """Return the new run's catalog, and the names of its entries."""
    check_empty(run, "Name a new run.")
    try:
        found = _read_folder(source, step) if source.is_dir() else _read_weights(source)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or source}: {error.strerror or error}. Name a "
            "checkpoint's file or folder on this machine."
        ) from error
    step = as_step(found.step or 0) if step is None else step
    writer = Writer(run, workers, Coordinator(), {}, found.tolerance)
    return writer.write_all_ranks(step, found.snapshots(), {}), [*found.state]


def _read_folder(folder: Path, step: int | None) -> Imported:
    if (folder / MARKER).exists():
        raise UsageError(f"{folder} is a wdcp run already. Use `wdcp copy`.")
    if (folder / ".metadata").is_file():
        adapter("torch")
        from wdcp.interchange.formats import dcp

        return _as_entries(dcp.read(folder), folder)
    if not (file := weights.find(folder)):
        inside = sorted(folder.glob("checkpoint-*"), key=lambda one: (len(one.name), one.name))
        hint = f"Name one, such as {inside[-1]}." if inside else "Name the file to import."
        raise UsageError(f"{folder} is not one Transformers, safetensors or DCP save. {hint}")
    if (folder / huggingface.TRAINER_STATE).exists():
        found = huggingface.read_trainer(folder, file)
        if step not in (None, found.step):
            raise UsageError(f"The Trainer in {folder} is at step {found.step}. Leave out --step.")
        return found
    return _read_weights(file)


def _read_weights(path: Path) -> Imported:
    path.stat()  # Report a missing file before a missing torch.
    value, metadata = weights.read(path)
    found = _as_entries(value, path, huggingface.entry_for(path))
    # wdcp's own exports record their step and tolerance.
    if metadata.get("step", "").isdecimal():
        found = replace(found, step=int(metadata["step"][:20]))
    try:
        tolerance = float(metadata.get("tolerance", 0))
    except ValueError:
        return found
    return replace(found, tolerance=tolerance) if 0 < tolerance <= limits.MAX_TOLERANCE else found


def _as_entries(saved: Any, source: Path, bare_entry: str = "model") -> Imported:
    if not isinstance(saved, Mapping) or not saved:
        what = "nothing" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise UsageError(f"{source} holds {what}. Save a state_dict, or a dict of them.")
    if all(_is_weight(name, value) for name, value in saved.items()):
        return Imported({bare_entry: saved})
    steps = (saved.get(name) for name in ("global_step", "step"))
    return Imported(
        dict(saved), next((one for one in steps if type(one) is int and one >= 0), None)
    )


def _is_weight(name: object, value: object) -> bool:
    return (
        isinstance(value, RawTensor)
        or str(name).endswith("_extra_state")
        or any(library.objects.loads_in_place(value) for library in active_adapters().values())
    )
