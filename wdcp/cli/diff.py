from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wdcp.cli.facts import facts, notes, tensor_notes
from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, finite, print_json, print_table, progress_bar, say
from wdcp.format.catalog import Checkpoint
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection

if TYPE_CHECKING:
    from wdcp.analysis.diff import Difference
    from wdcp.analysis.inventory import Tensor

# Of each entry, or an optimizer's moments, which move most, would crowd out the weights.
_WORST_SHOWN = 10


def diff(
    url: Url,
    first: Annotated[int, typer.Argument(metavar="A", min=0, help="The step to compare with.")],
    second: Annotated[int, typer.Argument(metavar="B", min=0, help="The step to look into.")],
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
        opened(run, Selection(first)) as old,
        opened(run, Selection(second)) as new,
        progress_bar("Comparing") as progress,
    ):
        found = differences(old, new, workers, progress)
    if as_json:
        a, b = (facts(one.reader.catalog, one.checkpoint) for one in (old, new))
        print_json({"a": a, "b": b, "tensors": [_facts(one) for one in found]})
    else:
        _print(found, old.checkpoint, new.checkpoint, show_all)


def _facts(one: "Difference") -> dict[str, Any]:
    return {
        "name": one.tensor.name,
        "rank": one.tensor.rank,
        "weight": one.tensor.weight,
        "status": one.status,
        "a": _form(one.old),
        "b": _form(one.new),
        "share_changed": one.share(one.tally.changed) if one.comparable else None,
        "relative_change": finite(one.relative_change) if one.measured else None,
        "largest_change": finite(one.tally.largest_change) if one.measured else None,
        "nan": one.tally.nan,
        "infinite": one.tally.infinite,
        "newly_not_finite": one.tally.broken,
    }


def _form(tensor: "Tensor | None") -> dict[str, Any] | None:
    return {"dtype": tensor.piece.dtype, "shape": list(tensor.piece.shape)} if tensor else None


def _print(found: Sequence["Difference"], old: Checkpoint, new: Checkpoint, show_all: bool) -> None:
    differing = [one for one in found if one.status != "unchanged"]
    notable = [one for one in found if one.status != "unchanged" or one.tally.nan]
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
    if broken := sum(bool(one.tally.broken) for one in found):
        say(f"NaN or infinity is new in {count(broken, 'tensor')}.")
    elif unsound := sum(bool(one.tally.nan or one.tally.infinite) for one in found):
        say(f"NaN or infinity is in {count(unsound, 'tensor')}, and was at step {old.step} too.")


def _worst(found: Sequence["Difference"]) -> list["Difference"]:
    seen, shown = Counter[str](), []
    for one in sorted(found, key=_is_raw_bytes):
        seen[one.tensor.entry] += 1
        if seen[one.tensor.entry] <= _WORST_SHOWN:
            shown.append(one)
    return shown


def _is_raw_bytes(one: "Difference") -> bool:
    """A loader's random state changes wholly at every step, and that says nothing."""
    return one.status == "changed" and one.tensor.piece.dtype == "uint8"


def _row(one: "Difference") -> list[str]:
    counts = {"NaN": one.tally.nan, "infinite": one.tally.infinite}
    remarks = [f"{number:,} {kind}" for kind, number in counts.items() if number]
    if one.status in ("added", "removed"):
        remarks.append(one.status)
    elif one.old and one.status in ("reshaped", "retyped"):
        was, now = (f"{it.piece.dtype}{list(it.piece.shape)}" for it in (one.old, one.tensor))
        remarks.append(f"{was} became {now}")
    sizes = one.relative_change, one.tally.largest_change
    return [
        one.tensor.name,
        _percent(one.share(one.tally.changed)) if one.comparable else "-",
        *(f"{size:.3g}" if one.measured else "-" for size in sizes),
        ", ".join([*remarks, *tensor_notes(one.tensor)]),
    ]


def _percent(share: float) -> str:
    """Only none is 0, and only all is 100."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(100 * share, 99.9):.3g}%"
