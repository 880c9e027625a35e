"""SVG charts that fit any width without a script: the marks stretch, but the text does not."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from wdcp.cli.describe import ratio
from wdcp.cli.output import count, size
from wdcp.cli.report import scales
from wdcp.cli.report.markup import Content, Markup, tag
from wdcp.cli.report.scales import Scale
from wdcp.format.catalog import Checkpoint

MOST_COLUMNS = 120
# With fewer checkpoints than this, the bars do not get any wider.
_MIN_COLUMNS = 8


class SaveStats(NamedTuple):
    checkpoint: Checkpoint
    replay: int
    state_bytes: int
    stored_bytes: int


class Columns:
    """Gives each checkpoint or group an equal column, since kept steps are unevenly spaced."""

    def __init__(self, saves: Sequence[SaveStats]) -> None:
        number = min(len(saves), MOST_COLUMNS)
        edges = (len(saves) * at // number for at in range(number + 1))
        self.groups = [saves[start:stop] for start, stop in pairwise(edges)]
        self.group_size = max(map(len, self.groups))
        self.width = 100 / max(len(self.groups), _MIN_COLUMNS)
        start = (100 - self.width * len(self.groups)) / 2
        self.middles = [start + (at + 0.5) * self.width for at in range(len(self.groups))]

    def placed(self) -> Iterable[tuple[float, Sequence[SaveStats]]]:
        return zip(self.middles, self.groups, strict=True)

    def bar(self, middle: float, top: float, bottom: float, kind: str) -> Markup:
        left, width = middle - 0.4 * self.width, 0.8 * self.width
        box = {"x": left, "y": top, "width": width, "height": bottom - top}
        return tag("rect", class_=kind, **{key: f"{value:.2f}" for key, value in box.items()})


def bytes_chart(columns: Columns) -> Markup:
    most = max(
        max(save.state_bytes, save.stored_bytes) for group in columns.groups for save in group
    )
    scale = scales.from_zero(most, lambda tick: size(tick).replace(".0 ", " ") if tick else "0")
    marks, full = [], []
    for middle, group in columns.placed():
        deltas = fmean(save.stored_bytes if save.replay else 0 for save in group)
        both = fmean(save.stored_bytes for save in group)
        if deltas:
            marks.append(columns.bar(middle, scale(deltas), 100, "delta"))
        if both > deltas:
            marks.append(columns.bar(middle, scale(both), scale(deltas), "base"))
        level = scale(fmean(save.state_bytes for save in group))
        full += [(middle + side * columns.width / 2, level) for side in (-1, 1)]

    full = [(0, full[0][1]), *full, (100, full[-1][1])]

    def describe(group: Sequence[SaveStats]) -> str:
        stored = round(fmean(save.stored_bytes for save in group))
        state = round(fmean(save.state_bytes for save in group))
        return f"{size(stored)} for {size(state)} ({ratio(state, stored)})"

    return _chart("Bytes per save", columns, scale, [marks, _line(full, "limit")], describe)


def replay_chart(columns: Columns, max_replay: int) -> Markup:
    def deepest(group: Sequence[SaveStats]) -> int:
        return max(save.replay for save in group)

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
    def values(group: Sequence[SaveStats]) -> list[float]:
        return [save.checkpoint.metrics[name] for save in group if name in save.checkpoint.metrics]

    scale = scales.fitting(
        [v for group in columns.groups for v in values(group) if math.isfinite(v)]
    )
    marks, lines = [], list[list[tuple[float, float]]]([[]])
    for middle, group in columns.placed():
        reported = values(group)
        finite = [v for v in reported if math.isfinite(v)]
        # Plot both the minimum and the maximum, so that no spike is averaged away.
        extremes = {min(finite), max(finite)} if finite else set()
        lines[-1] += [(middle, scale(v)) for v in sorted(extremes, key=finite.index)]
        if len(finite) < len(reported):
            marks.append(columns.bar(middle, 0, 100, "unsound"))
            lines.append([])
    marks += [_line(points, "metric") for points in lines if len(points) > 1]
    dotted = [v for v in lines if columns.group_size == 1 or len(v) == 1]
    if dots := "".join(f"M{x:.2f} {y}h0" for points in dotted for x, y in points):
        marks.append(tag("path", class_="metric dots", d=dots))

    def describe(group: Sequence[SaveStats]) -> str:
        found = values(group)
        shown = found if len(found) < 3 else [found[0], found[-1]]
        return " to ".join(f"{v:.5g}" for v in shown) or "not reported"

    return _chart(name, columns, scale, marks, describe), scale


def _line(points: Iterable[tuple[float, float]], kind: str) -> Markup:
    return tag("polyline", class_=kind, points=" ".join(f"{x:.2f},{y}" for x, y in points))


def _chart(
    label: str,
    columns: Columns,
    scale: Scale,
    marks: Content,
    describe: Callable[[Sequence[SaveStats]], str],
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
    """Draw a line wherever more steps are missing than is usual in this run."""
    jumps = [b[0].checkpoint.step - a[-1].checkpoint.step for a, b in pairwise(columns.groups)]
    return [
        tag("path", class_="gap", d=f"M{middle + columns.width / 2:.2f} 0V100")
        for middle, jump in zip(columns.middles, jumps, strict=False)
        if jump > 2 * sorted(jumps)[len(jumps) // 2]
    ]


def _step_labels(columns: Columns) -> list[Markup]:
    """Label the first and last steps, and three between them if the page is wide enough."""
    last = len(columns.groups) - 1
    labels = []
    for at in sorted({round(last * quarter / 4) for quarter in range(5)}):
        step = columns.groups[at][-1 if at == last else 0].checkpoint.step
        kind = "x" if at in (0, last) else "x roomy"
        kind += " end" if columns.middles[at] > 96 else ""
        x = 100 if kind.endswith("end") else columns.middles[at]
        labels.append(tag("text", f"{step:,}", class_=kind, x=f"{x:.2f}%", y="100%", dy=18))
    return labels


def _steps(group: Sequence[SaveStats]) -> str:
    first, last = group[0].checkpoint.step, group[-1].checkpoint.step
    return f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
