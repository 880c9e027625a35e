"""Charts of any width without a script: the marks stretch, and the text keeps its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from wdcp.cli.facts import ratio
from wdcp.cli.output import count, size
from wdcp.cli.report import scales
from wdcp.cli.report.markup import Content, Markup, tag
from wdcp.cli.report.scales import Scale
from wdcp.format.catalog import Checkpoint

MOST_COLUMNS = 120
# So that a few checkpoints do not become slabs.
_LEAST_COLUMNS = 8


class Saved(NamedTuple):
    checkpoint: Checkpoint
    replay: int
    state_bytes: int
    stored_bytes: int


class Columns:
    """A place for each checkpoint, or for a few in a row. Kept steps are too uneven for a scale."""

    def __init__(self, saves: Sequence[Saved]) -> None:
        number = min(len(saves), MOST_COLUMNS)
        edges = (len(saves) * at // number for at in range(number + 1))
        self.groups = [saves[start:stop] for start, stop in pairwise(edges)]
        self.each = max(map(len, self.groups))
        self.width = 100 / max(len(self.groups), _LEAST_COLUMNS)
        start = (100 - self.width * len(self.groups)) / 2
        self.middles = [start + (at + 0.5) * self.width for at in range(len(self.groups))]

    def placed(self) -> Iterable[tuple[float, Sequence[Saved]]]:
        return zip(self.middles, self.groups, strict=True)

    def bar(self, middle: float, top: float, bottom: float, kind: str) -> Markup:
        left, width = middle - 0.4 * self.width, 0.8 * self.width
        box = {"x": left, "y": top, "width": width, "height": bottom - top}
        return tag("rect", class_=kind, **{key: f"{value:.2f}" for key, value in box.items()})


def bytes_chart(columns: Columns) -> Markup:
    most = max(max(one.state_bytes, one.stored_bytes) for group in columns.groups for one in group)
    scale = scales.from_zero(most, lambda tick: size(tick).replace(".0 ", " ") if tick else "0")
    marks, full = [], []
    for middle, group in columns.placed():
        deltas = fmean(one.stored_bytes if one.replay else 0 for one in group)
        both = fmean(one.stored_bytes for one in group)
        if deltas:
            marks.append(columns.bar(middle, scale(deltas), 100, "delta"))
        if both > deltas:
            marks.append(columns.bar(middle, scale(both), scale(deltas), "base"))
        level = scale(fmean(one.state_bytes for one in group))
        full += [(middle + side * columns.width / 2, level) for side in (-1, 1)]

    full = [(0, full[0][1]), *full, (100, full[-1][1])]

    def describe(group: Sequence[Saved]) -> str:
        stored = round(fmean(one.stored_bytes for one in group))
        state = round(fmean(one.state_bytes for one in group))
        return f"{size(stored)} for {size(state)} ({ratio(state, stored)})"

    return _chart("Bytes per save", columns, scale, [marks, _line(full, "limit")], describe)


def replay_chart(columns: Columns, max_replay: int) -> Markup:
    def deepest(group: Sequence[Saved]) -> int:
        return max(one.replay for one in group)

    scale = scales.from_zero(max(max_replay, *map(deepest, columns.groups)), str)
    marks = [
        columns.bar(middle, scale(depth), 100, "delta")
        if (depth := deepest(group))
        else columns.bar(middle, 97, 100, "base")
        for middle, group in columns.placed()
    ]
    marks.append(_line([(0, scale(max_replay)), (100, scale(max_replay))], "limit"))
    return _chart(
        "Replay depth", columns, scale, marks, lambda group: count(deepest(group), "delta")
    )


def metric_chart(columns: Columns, name: str) -> tuple[Markup, Scale]:
    def values(group: Sequence[Saved]) -> list[float]:
        return [one.checkpoint.metrics[name] for one in group if name in one.checkpoint.metrics]

    scale = scales.fitting(
        [one for group in columns.groups for one in values(group) if math.isfinite(one)]
    )
    marks, lines = [], list[list[tuple[float, float]]]([[]])
    for middle, group in columns.placed():
        reported = values(group)
        sound = [one for one in reported if math.isfinite(one)]
        # Both extremes, so that no spike is averaged away.
        extremes = {min(sound), max(sound)} if sound else set()
        lines[-1] += [(middle, scale(one)) for one in sorted(extremes, key=sound.index)]
        if len(sound) < len(reported):
            marks.append(columns.bar(middle, 0, 100, "unsound"))
            lines.append([])
    marks += [_line(points, "metric") for points in lines if len(points) > 1]
    dotted = [one for one in lines if columns.each == 1 or len(one) == 1]
    if dots := "".join(f"M{x:.2f} {y}h0" for points in dotted for x, y in points):
        marks.append(tag("path", class_="metric dots", d=dots))

    def describe(group: Sequence[Saved]) -> str:
        found = values(group)
        shown = found if len(found) < 3 else [found[0], found[-1]]
        return " to ".join(f"{one:.5g}" for one in shown) or "not reported"

    return _chart(name, columns, scale, marks, describe), scale


def _line(points: Iterable[tuple[float, float]], kind: str) -> Markup:
    return tag("polyline", class_=kind, points=" ".join(f"{x:.2f},{y}" for x, y in points))


def _chart(
    label: str,
    columns: Columns,
    scale: Scale,
    marks: Content,
    describe: Callable[[Sequence[Saved]], str],
) -> Markup:
    axis: list[Markup] = []
    for tick, text in scale.ticks.items():
        y = f"{scale(tick)}%"
        axis += tag("line", x2="100%", y1=y, y2=y), tag("text", text, class_="y", x=-8, y=y)
    hovers = [
        tag(
            "rect",
            tag("title", f"{_steps(group)}: {describe(group)}"),
            class_="hover",
            x=f"{middle - columns.width / 2:.2f}",
            width=f"{columns.width:.2f}",
            height=100,
        )
        for middle, group in columns.placed()
    ]
    plot = tag(
        "svg", marks, _gaps(columns), hovers, viewBox="0 0 100 100", preserveAspectRatio="none"
    )
    return tag(
        "svg", axis, plot, _step_labels(columns), class_="chart", role="img", aria_label=label
    )


def _gaps(columns: Columns) -> list[Markup]:
    """Lines where more steps are missing than is usual in this run."""
    jumps = [b[0].checkpoint.step - a[-1].checkpoint.step for a, b in pairwise(columns.groups)]
    return [
        tag("path", class_="gap", d=f"M{middle + columns.width / 2:.2f} 0V100")
        for middle, jump in zip(columns.middles, jumps, strict=False)
        if jump > 2 * sorted(jumps)[len(jumps) // 2]
    ]


def _step_labels(columns: Columns) -> list[Markup]:
    """The first and the last, and those between where there is room."""
    last = len(columns.groups) - 1
    labels = []
    for at in sorted({round(last * quarter / 4) for quarter in range(5)}):
        step = columns.groups[at][-1 if at == last else 0].checkpoint.step
        kind = "x" if at in (0, last) else "x roomy"
        kind += " end" if columns.middles[at] > 96 else ""
        x = 100 if kind.endswith("end") else columns.middles[at]
        labels.append(tag("text", f"{step:,}", class_=kind, x=f"{x:.2f}%", y="100%", dy=18))
    return labels


def _steps(group: Sequence[Saved]) -> str:
    first, last = group[0].checkpoint.step, group[-1].checkpoint.step
    return f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
