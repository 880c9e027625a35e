"""The results as Markdown tables and a plot."""

from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.compare.restores import TABLED_DEPTHS
from benchmarks.compare.sizes import CHAIN, INTERVALS

Result = dict[str, Any]
Results = Mapping[str, Result]
Cell = Callable[[Result], str]


def _table(title: str, results: Results, rows: Mapping[str, Cell]) -> str:
    lines = [[title, *results], ["---", *("---:" for _ in results)]]
    lines += [[name, *map(cell, results.values())] for name, cell in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _per_save(result: Result, interval: int) -> float:
    """The bytes of a save in a run that has settled. Its first base holds the frozen weights."""
    added = result["sizes"]["added"][f"every-{interval}"]
    if interval == 1:
        return fmean(added[CHAIN:])
    base = result["sizes"]["added"]["every-1"][CHAIN]
    return float(base + (CHAIN - 1) * median(added[1:])) / CHAIN


def _size_rows() -> dict[str, Cell]:
    def ratio(find: Callable[[Result], float]) -> Cell:
        return lambda one: f"{one['sizes']['state_bytes'] / find(one):.2f}"

    def stored(interval: int) -> Cell:
        return ratio(lambda one: _per_save(one, interval))

    def xor(interval: int) -> Cell:
        return ratio(lambda one: one["sizes"]["xor"][str(interval)])

    def against_adapters(one: Result) -> str:
        added = one["sizes"]["added"]
        own = added.get("trained-only")
        return f"{median(added['every-1']) / median(own):.3f}" if own else ""

    return {
        "wdcp, one delta": ratio(lambda one: median(one["sizes"]["added"]["every-1"])),
        "wdcp, sent to a server, first base included": ratio(
            lambda one: one["sizes"]["sent_per_save"]
        ),
        **{f"wdcp, stored with bases, every {n}": stored(n) for n in INTERVALS},
        **{f"XOR + zstd, one delta, every {n}": xor(n) for n in INTERVALS},
        "A wdcp delta over the adapters' own": against_adapters,
    }


def tables(results: Results) -> str:
    first = next(iter(results.values()))

    def each(names: Any, cell: Callable[[Result, str], str]) -> dict[str, Cell]:
        def bound(name: str) -> Cell:
            return lambda one: cell(one, name)

        return {name: bound(name) for name in names}

    restored = [name for name in first["restore"] if "depth" not in name or name in TABLED_DEPTHS]
    sections = {
        "Job": {
            "State, MB": lambda one: f"{one['sizes']['state_bytes'] / 1e6:.0f}",
            "Step, ms": lambda one: f"{one['step'] * 1e3:.0f}",
        },
        "Stall per save, ms": each(
            first["costs"], lambda one, name: f"{one['costs'][name]['stall'] * 1e3:.1f}"
        ),
        "State over bytes written": _size_rows(),
        "Restore, s": each(restored, lambda one, name: f"{one['restore'][name]:.2f}"),
        "Peak memory of the process, MiB": each(
            first["peaks"], lambda one, name: f"{one['peaks'][name] / 2**20:.0f}"
        ),
    }
    found = [_table(title, results, rows) for title, rows in sections.items()]
    # A smaller job's buffers partly fit in memory that the allocator already holds.
    largest = max(results, key=lambda name: results[name]["sizes"]["state_bytes"])
    added = each(
        first["costs"], lambda one, name: f"{one['costs'][name]['peak_bytes'] / 2**20:.0f}"
    )
    found.append(_table("Peak added to the trainer, MiB", {largest: results[largest]}, added))
    return "\n\n".join(found)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    name = "distilgpt2" if "distilgpt2" in results else next(iter(results))
    result = results[name]
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    stall, size, restore = figure.subplots(1, 3)

    stalls = {saver: one["stall"] * 1e3 for saver, one in result["costs"].items()}
    ordered = sorted(stalls, key=stalls.__getitem__, reverse=True)
    colours = ["C0" if saver.startswith("wdcp") else "0.6" for saver in ordered]
    stall.barh(ordered, [stalls[saver] for saver in ordered], color=colours)
    stall.set(xscale="log", xlabel="ms", title="Stall per save")

    added = [one / 1e6 for one in result["sizes"]["added"]["every-1"]]
    size.bar(range(len(added)), added, label="wdcp")
    size.axhline(result["sizes"]["state_bytes"] / 1e6, color="0.4", label="full checkpoint")
    size.set(xlabel="step", ylabel="MB", title="Stored per save")

    times = result["restore"]
    restore.plot([times[f"depth {n}"] for n in range(CHAIN)], marker="o", label="wdcp, from disk")
    restore.axhline(times["cache"], linestyle="--", label="wdcp, from the cache")
    restore.axhline(times["torch.save"], color="0.4", label="torch.load")
    restore.set(xlabel="deltas replayed", ylabel="s", ylim=0, title="Restore")
    for axes in (size, restore):
        axes.legend()
    figure.suptitle(name)
    figure.savefig(path, dpi=80)
