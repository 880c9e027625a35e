"""Starting a run from another tool's checkpoint, whose format is found from its content."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from wdcp.codec.workers import Workers
from wdcp.errors import UsageError
from wdcp.format import limits
from wdcp.format.catalog import Catalog
from wdcp.format.names import MARKER
from wdcp.format.numbers import NUMPY_TYPES
from wdcp.interchange.formats import detect, huggingface, weights
from wdcp.interchange.imported import Imported, LeftOut, RawSubclass, RawTensor
from wdcp.interchange.pruning import prune
from wdcp.repository.client import Run
from wdcp.training.adapters import active_adapters, adapter
from wdcp.training.distributed.coordinator import Coordinator
from wdcp.training.instances import Instance, take_apart
from wdcp.training.options import as_step
from wdcp.training.save.flatten import is_stateful
from wdcp.training.save.writer import Writer, check_empty

_NAMES_SHOWN = 20
_TRUST = "If you trust the source, pass --allow-pickle, which could run any code."

logger = logging.getLogger("wdcp")


def import_into(
    run: Run,
    source: Path,
    step: int | None,
    workers: Workers,
    *,
    skip: Sequence[str] = (),
    allow_pickle: bool = False,
) -> tuple[Catalog, list[str], list[str]]:
    """Return the new run's catalog, its entries, and the names of what could not be kept."""
    check_empty(run, "Name a new run.")
    try:
        if source.is_dir():
            found = _read_folder(source, step, allow_pickle)
        else:
            found = _read_weights(source, allow_pickle)
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or source}: {error.strerror or error}. Name a "
            "checkpoint's file or folder on this machine."
        ) from error
    state, left_out = prune(found.state, skip, allow_pickle=allow_pickle)
    report = _describe(left_out, allow_pickle)
    if not state:
        raise UsageError(f"Nothing in {source} is left to import. {report}".strip())
    if report:
        logger.warning("%s", report)
    step = as_step(found.step or 0) if step is None else step
    snapshots = replace(found, state=state).snapshots(allow_pickle=allow_pickle)
    writer = Writer(run, workers, Coordinator(), {}, found.tolerance)
    return writer.write_all_ranks(step, snapshots, {}), [*state], [*left_out]


def _describe(left_out: Mapping[str, str], allow_pickle: bool) -> str:
    if not left_out:
        return ""
    # The names come from the file, so they are quoted to keep control characters off the terminal.
    named = [f"{name!r} ({repr(what)[1:-1]})" for name, what in left_out.items()]
    if len(named) > _NAMES_SHOWN:
        named[_NAMES_SHOWN:] = [f"and {len(named) - _NAMES_SHOWN} more, which --json lists"]
    hint = "" if allow_pickle else f" {_TRUST}"
    return f"Left out what cannot be stored as data: {', '.join(named)}.{hint}"


def _read_folder(folder: Path, step: int | None, allow_pickle: bool) -> Imported:
    if (folder / MARKER).exists():
        raise UsageError(f"{folder} is a wdcp run already. Use `wdcp copy`.")
    if (folder / ".metadata").is_file():
        adapter("torch")
        from wdcp.interchange.formats import dcp

        return _as_entries(dcp.read(folder, allow_pickle=allow_pickle), folder)
    if not (file := weights.find(folder)):
        detect.check_folder(folder)
        inside = sorted(folder.glob("checkpoint-*"), key=lambda one: (len(one.name), one.name))
        hint = f"Name one, such as {inside[-1]}." if inside else "Name the file to import."
        raise UsageError(f"{folder} is not one Transformers, safetensors or DCP save. {hint}")
    if (folder / huggingface.TRAINER_STATE).exists():
        found = huggingface.read_trainer(folder, file, allow_pickle=allow_pickle)
        if step not in (None, found.step):
            raise UsageError(f"The Trainer in {folder} is at step {found.step}. Leave out --step.")
        return found
    return _read_weights(file, allow_pickle)


def _read_weights(path: Path, allow_pickle: bool) -> Imported:
    value, metadata = weights.read(path, allow_pickle=allow_pickle)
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
    if isinstance(saved, LeftOut):
        raise UsageError(f"{source} holds {saved.what!r}, which is not data. {_TRUST}")
    if is_stateful(saved):
        saved = saved.state_dict()
    elif parts := saved if isinstance(saved, Instance) else take_apart(saved):
        saved = parts.plain
    if not isinstance(saved, Mapping) or not saved:
        what = "nothing" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise UsageError(f"{source} holds {what}. Save a state_dict, or a dict of them.")
    read = [(name, value) for name, value in saved.items() if not isinstance(value, LeftOut)]
    is_bare = hasattr(saved, "_metadata") or (read and all(_is_weight(*pair) for pair in read))
    return Imported({bare_entry: saved} if is_bare else dict(saved), _step_of(saved))


def _step_of(saved: Mapping[str, Any]) -> int | None:
    """Find the count of steps, which may be a tensor, a NumPy number or a whole float."""
    for name in ("global_step", "step"):
        if (value := saved.get(name)) is None:
            continue
        with suppress(RuntimeError, TypeError, ValueError):
            if isinstance(value, RawTensor):
                value = value.bits.view(NUMPY_TYPES.get(value.dtype, value.dtype))
            number = value.item() if hasattr(value, "item") else value
            if type(number) in (int, float) and number >= 0 and number % 1 == 0:
                return int(number)
        logger.warning("The source's %r is not a whole number from 0 up, so it is no step.", name)
    return None


def _is_weight(name: object, value: object) -> bool:
    return (
        isinstance(value, RawTensor | RawSubclass)
        or str(name).endswith("_extra_state")
        or any(library.objects.loads_in_place(value) for library in active_adapters().values())
    )
