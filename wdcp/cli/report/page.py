"""Builds the report's HTML page from a run's catalog alone."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files

from wdcp.cli.describe import marks, ratio, table_row
from wdcp.cli.output import count, size
from wdcp.cli.report import charts
from wdcp.cli.report.charts import Columns, SaveStats
from wdcp.cli.report.markup import Content, Markup, tag
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.history import plan
from wdcp.history.plan import Link
from wdcp.repository.interface import Head
from wdcp.repository.url import run_identity

_MAX_CHAINS, _MAX_METRICS, _MAX_ROWS = 12, 48, 500
_STRUCK_OUT = " Steps that a rollback abandoned are struck out."
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def page(url: str, head: Head, now: float) -> str:
    catalog = head.catalog
    url = re.sub(r"(?<=://)[^/]*@", "", url)  # Reports get shared, so remove any password.
    name = run_identity(url).rpartition("/")[2] or url
    saves = [_save_stats(catalog, ckpt) for ckpt in catalog.timeline]
    columns = Columns(saves)
    style = Markup(files(__package__).joinpath("style.css").read_text())
    body = [
        tag("h1", name),
        tag("p", f"{url}, as of {_time(now)} UTC", class_="quiet"),
        (
            tag("p", f"{path} is damaged: {why}. Newer steps may be missing.", class_="alarm")
            for path, why in head.damaged.items()
        ),
        (
            tag("p", plan.describe_divergence(catalog, newest, url), class_="alarm")
            for newest in catalog.timeline[-1:]
            if newest.non_finite
        ),
        _figures(catalog, saves),
        _sizes(columns),
        _replay(columns, catalog.settings.max_replay),
        _metrics(columns, catalog.timeline),
        _chains(catalog),
        _table(catalog),
    ]
    top = tag("head", _HEAD, tag("title", f"{name} - wdcp"), tag("style", style))
    return f"<!doctype html>\n{tag('html', top, tag('body', tag('main', body)), lang='en')}\n"


def _save_stats(catalog: Catalog, ckpt: Checkpoint) -> SaveStats:
    sizes = plan.state_bytes(catalog, ckpt), plan.stored_bytes(catalog, ckpt)
    return SaveStats(ckpt, plan.replay(catalog, ckpt), *sizes)


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"


def _figures(catalog: Catalog, saves: Sequence[SaveStats]) -> Markup:
    figures = {
        "Newest step": f"{saves[-1].checkpoint.step:,}",
        "Checkpoints kept": f"{len(saves):,}",
        "State": size(saves[-1].state_bytes),
        "In the store": size(sum(part.size for part in catalog.parts.values())),
        "As full checkpoints": size(sum(save.state_bytes for save in saves)),
    }
    if deltas := [save for save in saves if save.replay]:
        state = sum(save.state_bytes for save in deltas)
        figures["State over delta"] = ratio(state, sum(save.stored_bytes for save in deltas))
    return tag(
        "dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    )


def _section(title: str, explanation: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", explanation, class_="quiet"), content)


def _legend(**labels: str) -> Markup:
    keys = (tag("li", tag("i", class_=kind), label) for kind, label in labels.items())
    return tag("ul", keys, class_="legend")


def _sizes(columns: Columns) -> Markup:
    place = (
        "one kept checkpoint"
        if columns.group_size == 1
        else f"the mean of up to {columns.group_size} saves"
    )
    return _section(
        "Bytes per save",
        f"Each column is {place}, labelled by step. A dotted line marks steps that are not kept.",
        _legend(base="Base", delta="Delta", limit="Full checkpoint"),
        charts.bytes_chart(columns),
    )


def _replay(columns: Columns, max_replay: int) -> Markup:
    grouped = (
        ""
        if columns.group_size == 1
        else f" Each column is the deepest of up to {columns.group_size}."
    )
    return _section(
        "Replay depth",
        f"The deltas that a restore applies on top of its base.{grouped}",
        _legend(base="Base", delta="Deltas", limit=f"max_replay, {max_replay}"),
        charts.replay_chart(columns, max_replay),
    )


def _metrics(columns: Columns, timeline: Sequence[Checkpoint]) -> Markup:
    names = list(dict.fromkeys(name for ckpt in reversed(timeline) for name in ckpt.metrics))
    if not names:
        return _section("Metrics", "None were saved. Pass them to report() or save().")
    figures = []
    for name in names[:_MAX_METRICS]:
        chart, scale = charts.metric_chart(columns, name)
        values = {ckpt.step: ckpt.metrics[name] for ckpt in timeline if name in ckpt.metrics}
        last = max(values)
        remark = f"{values[last]:.5g} at step {last:,}{'; log scale' if scale.is_log else ''}"
        caption = [tag("h3", name), tag("span", remark, class_="quiet")]
        if bad_steps := [step for step, value in values.items() if not math.isfinite(value)]:
            alarm = f"NaN or infinite at {plan.describe_numbers('step', bad_steps, most=4)}"
            caption.append(tag("span", alarm, class_="alarm"))
        figures.append(tag("figure", tag("figcaption", caption), chart))
    return _section(
        "Metrics",
        f"As saved with each kept checkpoint.{_truncation('first', _MAX_METRICS, len(names))}",
        tag("div", figures, class_="metrics"),
    )


def _truncation(which: str, shown: int, total: int) -> str:
    return f" These are the {which} {shown:,} of {total:,}." if total > shown else ""


def _chains(catalog: Catalog) -> Markup:
    on_base: dict[str, list[Checkpoint]] = {}
    for ckpt in catalog.checkpoints:
        deepest = max((plan.chain(catalog, part) for part in ckpt.parts), key=len)
        on_base.setdefault(deepest[0], []).append(ckpt)
    rows = []
    for members in list(on_base.values())[-_MAX_CHAINS:]:
        links = plan.links(catalog, members)
        total = tag("span", size(sum(link.nbytes for link in links)), class_="quiet")
        rows.append(tag("li", map(_link, links), total))
    return _section(
        "Chains",
        "Each row is a base and the deltas that build on it, oldest first."
        + ("" if all(ckpt.exact for ckpt in catalog.checkpoints) else " ≈ is approximate.")
        + ("" if len(catalog.timeline) == len(catalog.checkpoints) else _STRUCK_OUT)
        + _truncation("newest", _MAX_CHAINS, len(on_base)),
        _legend(base="Base", delta="Delta", expired="Expired, but needed by later steps"),
        tag("ol", rows, class_="chains"),
    )


def _link(link: Link) -> Markup:
    kind, ckpt = "delta" if link.is_delta else "base", link.checkpoint
    about = ", ".join([kind, size(link.nbytes), *(marks(ckpt) if ckpt else ["expired"])])
    if not ckpt:
        return tag("span", "" if link.is_delta else "base", class_="link expired", title=about)
    step = tag("s", str(ckpt.step)) if ckpt.abandoned else str(ckpt.step)
    remark = tag("small", " pinned") if ckpt.pinned else ""
    return tag("span", "" if ckpt.exact else "≈", step, remark, class_=f"link {kind}", title=about)


def _table(catalog: Catalog) -> Markup:
    newest = (table_row(catalog, ckpt, _time) for ckpt in catalog.checkpoints[::-1][:_MAX_ROWS])
    rows = [[f"{step:,}", *map(str, cells)] for step, *cells in newest]
    headings = ["Step", "Kind", "Replay", "Stored", "Ratio", "Saved (UTC)", "Notes"]
    table = tag(
        "table",
        tag("tr", (tag("th", name) for name in headings)),
        (tag("tr", (tag("td", cell) for cell in row)) for row in rows),
    )
    return _section(
        "Checkpoints",
        "Newest first, with any that a rollback abandoned."
        + _truncation("newest", _MAX_ROWS, len(catalog.checkpoints)),
        tag("details", tag("summary", count(len(rows), "row")), tag("div", table, tabindex=0)),
    )
