"""The `wdcp diff` command."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wdcp.cli.describe import checkpoint_json, notes, tensor_notes
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url, select
from wdcp.cli.output import count, finite, print_json, print_table, progress_bar, say
from wdcp.format.catalog import Checkpoint
from wdcp.history.info import checkpoint_info
from wdcp.repository.client import Run

if TYPE_CHECKING:
    from wdcp.analysis.diff import Difference
    from wdcp.analysis.inventory import Tensor

# The limit is for each entry. Otherwise an optimizer's moments would crowd out the weights.
_WORST_SHOWN = 10


def diff(
    url: Url,
    first: Annotated[str, typer.Argument(metavar="A", help="The step to compare with.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The step to look into.")],
    show_all: Annotated[
        bool, typer.Option("--all", help="Show every tensor, not only each entry's worst.")
    ] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show how each tensor changed from step A to step B, worst first."""
    from wdcp.analysis.diff import differences
    from wdcp.codec.workers import Workers
    from wdcp.reader.checkpoint import opened

    with (
        Run.open(url, timeout=timeout) as run,
        Workers() as workers,
        opened(run, select(first)) as old,
        opened(run, select(second)) as new,
        progress_bar("Comparing") as progress,
    ):
        found = differences(old, new, workers, progress)
    if as_json:
        infos = (checkpoint_info(side.reader.catalog, side.checkpoint) for side in (old, new))
        a, b = map(checkpoint_json, infos)
        print_json({"a": a, "b": b, "tensors": [_tensor_json(item) for item in found]})
    else:
        _print(found, old.checkpoint, new.checkpoint, show_all)


def _tensor_json(item: "Difference") -> dict[str, Any]:
    return {
        "name": item.tensor.name,
        "rank": item.tensor.rank,
        "weight": item.tensor.weight,
        "status": item.status,
        "a": _layout_json(item.old),
        "b": _layout_json(item.new),
        "share_changed": item.share(item.stats.changed) if item.comparable else None,
        "relative_change": finite(item.relative_change) if item.measured else None,
        "largest_change": finite(item.stats.largest_change) if item.measured else None,
        "nan": item.stats.nan,
        "infinite": item.stats.infinite,
        "newly_not_finite": item.stats.newly_not_finite,
    }


def _layout_json(tensor: "Tensor | None") -> dict[str, Any] | None:
    return {"dtype": tensor.piece.dtype, "shape": list(tensor.piece.shape)} if tensor else None


def _print(found: Sequence["Difference"], old: Checkpoint, new: Checkpoint, show_all: bool) -> None:
    differing = [item for item in found if item.status != "unchanged"]
    notable = [item for item in found if item.status != "unchanged" or item.stats.nan]
    if shown := found if show_all else _worst(notable):
        print_table(["Tensor", ">Changed", ">Relative", ">Largest", "Notes"], map(_row, shown))
        print()
    for checkpoint in (old, new):
        if remarks := notes(checkpoint):
            say(f"Step {checkpoint.step}: {remarks}")
    more = " --all shows the rest." if len(shown) < len(notable) else ""
    say(
        f"From step {old.step} to {new.step}, {len(differing):,} of "
        f"{count(len(found), 'tensor')} changed.{more}"
    )
    if newly_bad := sum(bool(item.stats.newly_not_finite) for item in found):
        say(f"NaN or infinity is new in {count(newly_bad, 'tensor')}.")
    elif not_finite := sum(bool(item.stats.nan or item.stats.infinite) for item in found):
        say(f"NaN or infinity is in {count(not_finite, 'tensor')}, and was at step {old.step} too.")


def _worst(found: Sequence["Difference"]) -> list["Difference"]:
    seen, shown = Counter[str](), []
    for item in sorted(found, key=_is_raw_bytes):
        seen[item.tensor.entry] += 1
        if seen[item.tensor.entry] <= _WORST_SHOWN:
            shown.append(item)
    return shown


def _is_raw_bytes(item: "Difference") -> bool:
    """Whether this is a change in raw bytes, such as a loader's random state, which is noise."""
    return item.status == "changed" and item.tensor.piece.dtype == "uint8"


def _row(item: "Difference") -> list[str]:
    counts = {"NaN": item.stats.nan, "infinite": item.stats.infinite}
    remarks = [f"{number:,} {kind}" for kind, number in counts.items() if number]
    if item.status in ("added", "removed"):
        remarks.append(item.status)
    elif item.old and item.status in ("reshaped", "retyped"):
        was, now = (f"{t.piece.dtype}{list(t.piece.shape)}" for t in (item.old, item.tensor))
        remarks.append(f"{was} became {now}")
    sizes = item.relative_change, item.stats.largest_change
    return [
        item.tensor.name,
        _percent(item.share(item.stats.changed)) if item.comparable else "-",
        *(f"{size:.3g}" if item.measured else "-" for size in sizes),
        ", ".join([*remarks, *tensor_notes(item.tensor)]),
    ]


def _percent(share: float) -> str:
    """Format a fraction, without rounding it to 0% or 100%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(100 * share, 99.9):.3g}%"
