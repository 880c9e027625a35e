from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wdcp.cli.choosing import Best, ById, ByStep, Exact, selection
from wdcp.cli.facts import facts, notes, ratio, tensor_notes
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, local_time, print_json, print_table, say, size
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.history import chains, plan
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

    wanted = selection(step, checkpoint_id, best, exact)
    with Run.open(url, timeout=timeout) as run, opened(run, wanted) as contents:
        tensors = inventory(contents)
    catalog, checkpoint = contents.reader.catalog, contents.checkpoint
    shown = facts(catalog, checkpoint) | {
        "entries": _entries(list(contents.state), tensors),
        "tensors": [_tensor_facts(tensor) for tensor in tensors],
        "chain": _chain(catalog, checkpoint),
    }
    if as_json:
        print_json(shown)
    else:
        _print(shown, checkpoint, tensors)


def _entries(names: Sequence[str], tensors: Sequence["Tensor"]) -> list[dict[str, Any]]:
    held: dict[str, list[Tensor]] = {name: [] for name in names}
    for tensor in tensors:
        held.setdefault(tensor.entry, []).append(tensor)
    return [
        {
            "name": name,
            "tensors": len(some),
            "bytes": sum(one.piece.nbytes for one in some if not one.tied_to),
            "stored_bytes": sum(one.stored_bytes for one in some),
        }
        for name, some in held.items()
    ]


def _tensor_facts(tensor: "Tensor") -> dict[str, Any]:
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
    pointed = plan.needed_parts(catalog, [checkpoint]) - plan.chained_parts(catalog, [checkpoint])
    rows: list[tuple[Checkpoint | None, str, Sequence[str]]] = [
        (link.checkpoint, "delta" if link.is_delta else "base", link.parts)
        for link in chains.links(catalog, [checkpoint])
    ]
    if pointed:
        rows.insert(0, (None, "unchanged chunks", sorted(pointed)))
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
    """The longest table comes first, so that the summary stays on the screen."""
    print_table(
        ["Tensor", "Type", "Shape", ">Size", ">Stored", "Notes"],
        (
            [
                *(one.name, one.piece.dtype, list(one.piece.shape)),
                *(size(one.piece.nbytes), size(one.stored_bytes), ", ".join(tensor_notes(one))),
            ]
            for one in tensors
        ),
    )
    print()
    print_table(
        ["Entry", ">Tensors", ">Size", ">Stored"],
        (
            [one["name"], one["tensors"], size(one["bytes"]), size(one["stored_bytes"])]
            for one in shown["entries"]
        ),
    )
    print()
    print_table(
        ["Chain", ">Step", ">Size"],
        (
            [one["kind"], "-" if one["step"] is None else one["step"], size(one["bytes"])]
            for one in shown["chain"]
        ),
    )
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
