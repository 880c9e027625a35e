"""The `wdcp restore` command."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from wdcp import flags
from wdcp.cli.describe import caveat
from wdcp.cli.options import (
    DEFAULT_TIMEOUT,
    AllowPickle,
    Best,
    ById,
    ByStep,
    Exact,
    Json,
    Timeout,
    Url,
    select,
)
from wdcp.cli.output import count, print_json, print_table, progress_bar, say, size
from wdcp.cli.targets import (
    CastTo,
    Config,
    Embeddings,
    Force,
    InFormat,
    MaxShardSize,
    Only,
    Output,
    Rank,
    Target,
)
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.history import plan
from wdcp.repository.client import Run
from wdcp.repository.interface import Head, Selection


def restore(
    url: Url,
    output: Output = None,
    step: ByStep = None,
    checkpoint_id: ById = None,
    best: Best = False,
    exact: Exact = False,
    average: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            parser=flags.count(least=1),
            help="Write the mean of the weights of the last N checkpoints, up to the chosen one.",
        ),
    ] = None,
    only: Only = None,
    dtype: CastTo = None,
    folder_format: InFormat = None,
    max_shard_size: MaxShardSize = None,
    config: Config = None,
    embeddings: Embeddings = None,
    rank: Rank = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    force: Force = False,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write one checkpoint, or the mean of several, to a file or a folder."""
    wanted = select(step, checkpoint_id, best, exact)
    with Run.open(url, timeout=timeout) as run:
        if dry_run:
            _print_plan(run.existing_head(), wanted, average, as_json)
            return
        from wdcp.codec.workers import Workers
        from wdcp.interchange import averaging
        from wdcp.interchange.exporter import Export
        from wdcp.interchange.selection import weights_entry
        from wdcp.interchange.sources import Stored
        from wdcp.reader.checkpoint import opened

        target = Target.parse(output, folder_format, max_shard_size, config, embeddings)
        opening = (
            averaging.opened_last(run, wanted, average, rank)
            if average
            else opened(run, wanted, rank=rank)
        )
        with (
            target.atomic_output(force) as temporary,
            Workers() as workers,
            opening as reader,
            progress_bar("Restoring") as progress,
        ):
            weights_alone = target.holds_model_alone or average  # A mean cannot be resumed from.
            only = only or (weights_entry(reader.state) if weights_alone else [])
            source = (
                averaging.average(reader, only, dtype, workers, progress)
                if average
                else Stored(reader, workers, progress)
            )
            export = Export(source, only, dtype)
            written = target.write(export, temporary, allow_pickle=allow_pickle)
    checkpoints = reader.reader.checkpoints
    summary = _summary_json(reader.reader.catalog, checkpoints, bool(average))
    if as_json:
        print_json(summary | {"output": str(target.path), "bytes": written})
    else:
        what = f"{', '.join(only)} of " if only else ""
        say(
            f"Wrote {what}{_describe(checkpoints)} to {target.path} ({size(written)}), replaying "
            f"{count(summary['replay'], 'delta')}.{_caveat(checkpoints)}"
        )


def _summary_json(
    catalog: Catalog, checkpoints: Sequence[Checkpoint], averaged: bool
) -> dict[str, Any]:
    return {
        "step": checkpoints[-1].step,
        "replay": sum(link.is_delta for link in plan.links(catalog, checkpoints)),
        "exact": all(checkpoint.exact for checkpoint in checkpoints),
    } | ({"averaged": [checkpoint.step for checkpoint in checkpoints]} if averaged else {})


def _describe(checkpoints: Sequence[Checkpoint]) -> str:
    steps = plan.describe_steps([checkpoint.step for checkpoint in checkpoints])
    return f"the mean of {steps}" if len(checkpoints) > 1 else steps


def _caveat(checkpoints: Sequence[Checkpoint]) -> str:
    return caveat(max(checkpoint.tolerance for checkpoint in checkpoints))


def _print_plan(head: Head, wanted: Selection, average: int | None, as_json: bool) -> None:
    catalog, checkpoints = head.catalog, [head.select(wanted)]
    if average:
        from wdcp.interchange.averaging import last_checkpoints

        checkpoints = last_checkpoints(head, wanted, average)
    chained = plan.chained_parts(catalog, checkpoints)
    needed = plan.needed_parts(catalog, checkpoints)
    files = [
        (f"{PARTS}/{name}", "delta" if part.parent else "base", part.size)
        if name in chained
        else (f"{PARTS}/{name}", "unchanged chunks", part.size)
        for name, part in catalog.parts.items()
        if name in needed
    ]
    summary = _summary_json(catalog, checkpoints, bool(average))
    if as_json:
        listed = [{"path": path, "kind": kind, "bytes": nbytes} for path, kind, nbytes in files]
        print_json(summary | {"files": listed})
        return
    print_table(["File", "Kind", ">Size"], ((*file[:2], size(file[2])) for file in files))
    print()
    bases = sum(not link.is_delta for link in plan.links(catalog, checkpoints))
    say(
        f"{_describe(checkpoints).capitalize()} is {'a base' if bases == 1 else f'{bases} bases'} "
        f"and {count(summary['replay'], 'delta')}: at most "
        f"{size(sum(file[2] for file in files))} to read, for "
        f"{size(plan.state_bytes(catalog, checkpoints[-1]))} of state.{_caveat(checkpoints)} "
        "Nothing was written."
    )
