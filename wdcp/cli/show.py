"""The `wdcp show` command."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wdcp.cli.describe import checkpoint_json, notes, ratio, tensor_notes
from wdcp.cli.options import DEFAULT_TIMEOUT, Best, ById, ByStep, Exact, Json, Timeout, Url, select
from wdcp.cli.output import count, local_time, print_json, print_table, say, size
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.history import plan
from wdcp.history.info import checkpoint_info
from wdcp.repository.client import Run

if TYPE_CHECKING:
    from wdcp.analysis.inventory import Tensor


def show(
    url: Url,
    step: ByStep = None,
    checkpoint_id: ById = None,
    best: Best = False,
    exact: Exact = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show one checkpoint's tensors, their sizes, and the chain that restores it."""
    from wdcp.analysis.inventory import inventory
    from wdcp.reader.checkpoint import opened

    wanted = select(step, checkpoint_id, best, exact)
    with Run.open(url, timeout=timeout) as run, opened(run, wanted) as reader:
        tensors = inventory(reader)
    catalog, checkpoint = reader.reader.catalog, reader.checkpoint
    shown = checkpoint_json(checkpoint_info(catalog, checkpoint)) | {
        "non_finite": checkpoint.non_finite,
        "entries": _entries(list(reader.state), tensors),
        "tensors": [_tensor_json(tensor) for tensor in tensors],
        "chain": _chain(catalog, checkpoint),
    }
    if as_json:
        print_json(shown)
    else:
        _print(shown, checkpoint, tensors)


def _entries(names: Sequence[str], tensors: Sequence["Tensor"]) -> list[dict[str, Any]]:
    by_entry: dict[str, list[Tensor]] = {name: [] for name in names}
    for tensor in tensors:
        by_entry.setdefault(tensor.entry, []).append(tensor)
    return [
        {
            "name": name,
            "tensors": len(group),
            "bytes": sum(t.piece.nbytes for t in group if not t.tied_to),
            "stored_bytes": sum(t.stored_bytes for t in group),
        }
        for name, group in by_entry.items()
    ]


def _tensor_json(tensor: "Tensor") -> dict[str, Any]:
    return {
        "name": tensor.name,
        "rank": tensor.rank,
        "dtype": tensor.piece.dtype,
        "shape": list(tensor.piece.shape),
        "bytes": tensor.piece.nbytes,
        "stored_bytes": tensor.stored_bytes,
        "tied_to": tensor.tied_to,
        "weight": tensor.weight,
    }


def _chain(catalog: Catalog, checkpoint: Checkpoint) -> list[dict[str, Any]]:
    reused = plan.needed_parts(catalog, [checkpoint]) - plan.chained_parts(catalog, [checkpoint])
    rows: list[tuple[Checkpoint | None, str, Sequence[str]]] = [
        (link.checkpoint, "delta" if link.is_delta else "base", link.parts)
        for link in plan.links(catalog, [checkpoint])
    ]
    if reused:
        rows.insert(0, (None, "unchanged chunks", sorted(reused)))
    return [
        {
            "step": listed.step if listed else None,
            "kind": kind,
            "bytes": sum(catalog.parts[part].size for part in parts),
            "files": [f"{PARTS}/{part}" for part in parts],
        }
        for listed, kind, parts in rows
    ]


def _print(shown: Mapping[str, Any], checkpoint: Checkpoint, tensors: Sequence["Tensor"]) -> None:
    """Print the tables, longest first, so that the summary stays on the screen."""
    print_table(["Tensor", "Type", "Shape", ">Size", ">Stored", "Notes"], map(_tensor_row, tensors))
    print()
    print_table(["Entry", ">Tensors", ">Size", ">Stored"], map(_entry_row, shown["entries"]))
    print()
    print_table(["Chain", ">Step", ">Size"], map(_chain_row, shown["chain"]))
    print()
    state, stored = shown["state_bytes"], shown["stored_bytes"]
    ranks = f" by {shown['ranks']} ranks" if shown["ranks"] > 1 else ""
    say(
        f"Step {checkpoint.step} is a {shown['kind']}, saved {local_time(checkpoint.time)}{ranks}: "
        f"{size(state)} of state in {size(stored)} ({ratio(state, stored)}). Restoring it replays "
        f"{count(shown['replay'], 'delta')}."
    )
    if remarks := notes(checkpoint):
        say(remarks)
    if checkpoint.non_finite:
        say(f"NaN or infinity is in {', '.join(map(repr, checkpoint.non_finite))}.")


def _tensor_row(tensor: "Tensor") -> list[object]:
    piece, remarks = tensor.piece, ", ".join(tensor_notes(tensor))
    sizes = size(piece.nbytes), size(tensor.stored_bytes)
    return [tensor.name, piece.dtype, list(piece.shape), *sizes, remarks]


def _entry_row(entry: Mapping[str, Any]) -> list[object]:
    return [entry["name"], entry["tensors"], size(entry["bytes"]), size(entry["stored_bytes"])]


def _chain_row(link: Mapping[str, Any]) -> list[object]:
    return [link["kind"], "-" if link["step"] is None else link["step"], size(link["bytes"])]
