"""The results as a Markdown table and a plot."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.finish.lives import PHASES, Outcome
from benchmarks.finish.tools import Intervals

_COLUMNS = ["Tool", "Saves every", "Total, s", *PHASES, "Steps lost"]
HEADER = f"| {' | '.join(_COLUMNS)} |\n| --- |{' ---: |' * (len(_COLUMNS) - 1)}"


def table_row(name: str, intervals: Intervals | None, outcome: Outcome) -> str:
    every = str(intervals.save) if intervals else ""
    if intervals and intervals.upload:
        every += f" (uploads: {intervals.upload})"
    seconds = [f"{one:.1f}" for one in (sum(outcome.seconds.values()), *outcome.seconds.values())]
    return f"| {' | '.join([name, every, *seconds, str(outcome.redone_steps)])} |"


def plot(outcomes: Mapping[str, Outcome], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    names = sorted(outcomes, key=lambda name: -sum(outcomes[name].seconds.values()))
    ends = [0.0] * len(names)
    for phase, colour in zip(PHASES, ("0.75", "C3", "C1", "C0", "0.35"), strict=True):
        widths = [outcomes[name].seconds[phase] for name in names]
        bars = axes.barh(names, widths, left=ends, color=colour, label=phase)
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    axes.bar_label(bars, [f"{end:.0f} s" for end in ends], padding=3)
    axes.set(xlabel="seconds to finish", xlim=(0, 1.08 * max(ends)), title=title)
    figure.legend(loc="outside lower center", ncols=len(PHASES), frameon=False)
    figure.savefig(path, dpi=90)
