"""The `wdcp restore` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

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
from wdcp.cli.targets import Format, Target
from wdcp.errors import UsageError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.history import plan
from wdcp.repository.client import Run


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), Dtype.float32),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), Dtype.float16),
    **dict.fromkeys(("bfloat16", "bf16"), Dtype.bfloat16),
}


def _parse_dtype(text: str) -> Dtype:
    if dtype := _DTYPES.get(text.strip().lower().removeprefix("torch.")):
        return dtype
    raise UsageError(f"It takes float32 (fp32), float16 (fp16) or bfloat16 (bf16), not {text!r}.")


def restore(
    url: Url,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="A .pt, .safetensors or folder path."),
    ] = None,
    step: ByStep = None,
    checkpoint_id: ById = None,
    best: Best = False,
    exact: Exact = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An entry, a dotted name or a pattern. Can be repeated."),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        typer.Option(
            metavar="TYPE",
            parser=flags.parser(_parse_dtype),
            help="Cast floats to fp32, fp16 or bf16.",
        ),
    ] = None,
    folder_format: Annotated[
        Format | None, typer.Option("--format", help="If the name of OUT does not tell.")
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of a folder's safetensors; 5GB by default.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="PATH", parser=flags.path, help="A config.json to put in the folder."),
    ] = None,
    embeddings: Annotated[
        bool | None,
        typer.Option(help="Whether a LoRA adapter holds the embeddings. By default, as in PEFT."),
    ] = None,
    rank: Annotated[int, typer.Option(min=0, help="Whose per-rank state to write.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite OUT.")] = False,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write one checkpoint to a file or a folder."""
    wanted = select(step, checkpoint_id, best, exact)
    with Run.open(url, timeout=timeout) as run:
        if dry_run:
            head = run.existing_head()
            _print_plan(head.catalog, head.select(wanted), as_json)
            return
        from wdcp.codec.workers import Workers
        from wdcp.interchange.exporter import Export
        from wdcp.interchange.selection import weights_entry
        from wdcp.reader.checkpoint import opened

        target = Target.parse(output, folder_format, max_shard_size, config, embeddings)
        with (
            target.atomic_output(force) as temporary,
            Workers() as workers,
            opened(run, wanted, rank=rank) as reader,
            progress_bar("Restoring") as progress,
        ):
            if not only and target.kind == "shards":  # `from_pretrained` ignores prefixed names.
                only = weights_entry(reader.state)
            export = Export(reader, only or [], dtype and dtype.value, workers, progress)
            target.write(export, temporary, allow_pickle=allow_pickle)
            files = [*temporary.iterdir()] if temporary.is_dir() else [temporary]
            written = sum(file.stat().st_size for file in files)
    checkpoint = reader.checkpoint
    deltas = plan.replay(reader.reader.catalog, checkpoint)
    if as_json:
        print_json(
            {**_summary_json(checkpoint, deltas), "output": str(target.path), "bytes": written}
        )
    else:
        what = f"{', '.join(only)} of " if only else ""
        say(
            f"Wrote {what}step {checkpoint.step} to {target.path} ({size(written)}), replaying "
            f"{count(deltas, 'delta')}.{caveat(checkpoint.tolerance)}"
        )


def _summary_json(checkpoint: Checkpoint, deltas: int) -> dict[str, object]:
    return {"step": checkpoint.step, "replay": deltas, "exact": checkpoint.exact}


def _print_plan(catalog: Catalog, checkpoint: Checkpoint, as_json: bool) -> None:
    chained = plan.chained_parts(catalog, [checkpoint])
    needed = plan.needed_parts(catalog, [checkpoint])
    files = [
        (f"{PARTS}/{name}", "delta" if part.parent else "base", part.size)
        if name in chained
        else (f"{PARTS}/{name}", "unchanged chunks", part.size)
        for name, part in catalog.parts.items()
        if name in needed
    ]
    deltas = plan.replay(catalog, checkpoint)
    if as_json:
        listed = [{"path": path, "kind": kind, "bytes": nbytes} for path, kind, nbytes in files]
        print_json({**_summary_json(checkpoint, deltas), "files": listed})
        return
    print_table(["File", "Kind", ">Size"], ((*file[:2], size(file[2])) for file in files))
    print()
    say(
        f"Step {checkpoint.step} is a base and {count(deltas, 'delta')}: at most "
        f"{size(sum(file[2] for file in files))} to read, for "
        f"{size(plan.state_bytes(catalog, checkpoint))} of state.{caveat(checkpoint.tolerance)} "
        "Nothing was written."
    )
