import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from wdcp.cli.options import DEFAULT_TIMEOUT, Json, Timeout, Url
from wdcp.cli.output import count, print_json, print_table, progress_bar, say, size
from wdcp.errors import StorageError, UsageError
from wdcp.format.catalog import Catalog, Checkpoint
from wdcp.format.names import PARTS
from wdcp.history import plan
from wdcp.repository.interface import Selection
from wdcp.repository.run import Run

_SUFFIXES = (".pt", ".pth", ".safetensors")


def restore(
    url: Url,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="A .pt or .safetensors file to write."),
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, help="The newest if left out.")] = None,
    checkpoint_id: Annotated[
        int | None, typer.Option("--id", min=0, help="A checkpoint that `list --all` shows.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Leave out approximate steps.")] = False,
    rank: Annotated[int, typer.Option(min=0, help="Whose per-rank state to write.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite OUT.")] = False,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Load pickled objects, which can run any code.")
    ] = False,
    as_json: Json = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write one checkpoint to a file."""
    if checkpoint_id is not None and (step is not None or exact):
        raise UsageError("--id names one checkpoint, so leave out --step and --exact.")
    wanted = Selection(step, checkpoint_id, exact)
    with Run.open(url, timeout=timeout) as run:
        if dry_run:
            head = run.existing_head()
            _print_plan(head.catalog, head.select(wanted), as_json)
            return
        output = _checked_output(output, force)
        with _written_whole(output, force) as temporary:
            checkpoint, deltas = _write(run, wanted, rank, temporary, allow_pickle)
    written = output.stat().st_size
    if as_json:
        print_json({**_facts(checkpoint, deltas), "output": str(output), "bytes": written})
    else:
        say(
            f"Wrote step {checkpoint.step} to {output} ({size(written)}), replaying "
            f"{count(deltas, 'delta')}.{_caveat(checkpoint)}"
        )


def _facts(checkpoint: Checkpoint, deltas: int) -> dict[str, object]:
    return {"step": checkpoint.step, "replay": deltas, "exact": checkpoint.exact}


def _caveat(checkpoint: Checkpoint) -> str:
    return "" if checkpoint.exact else f" It is {plan.describe_accuracy(checkpoint)}."


def _write(
    run: Run, wanted: Selection, rank: int, path: Path, allow_pickle: bool
) -> tuple[Checkpoint, int]:
    from wdcp.codec.workers import Workers
    from wdcp.replay import safetensors
    from wdcp.replay.contents import opened
    from wdcp.training.adapters import adapter
    from wdcp.training.restoring import read_values

    with (
        Workers() as workers,
        opened(run, wanted, rank=rank) as contents,
        progress_bar("Restoring") as progress,
    ):
        if path.suffix == ".safetensors":
            safetensors.write(contents, path, workers, progress)
        else:
            adapter("torch")  # Says what to install, if torch is missing.
            import torch

            state = read_values(
                contents, contents.state, workers, allow_pickle=allow_pickle, progress=progress
            )
            with path.open("wb") as file:
                try:
                    torch.save(state, file)
                except RuntimeError as error:  # How torch reports a full disk.
                    raise OSError(error.__context__ or error) from error
        return contents.checkpoint, plan.replay(contents.reader.catalog, contents.checkpoint)


def _checked_output(output: Path | None, force: bool) -> Path:
    if output is None or output.suffix not in _SUFFIXES:
        raise UsageError("Name a .pt or .safetensors file to write, as in -o checkpoint.pt.")
    output = output.expanduser()
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file to write.")
    _refuse_to_overwrite(output, force)
    return output


def _refuse_to_overwrite(output: Path, force: bool) -> None:
    if not force and os.path.lexists(output):
        raise UsageError(f"{output} exists. Pass --force to overwrite it, or choose another name.")


@contextmanager
def _written_whole(output: Path, force: bool) -> Iterator[Path]:
    temporary = output.with_name(f".wdcp-{secrets.token_hex(4)}{output.suffix}")
    try:
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with temporary.open("rb") as file:
                os.fsync(file.fileno())
            _refuse_to_overwrite(output, force)
            temporary.replace(output)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {output}: {error.strerror or error}. Check its folder and the room left."
        ) from error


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
        print_json({**_facts(checkpoint, deltas), "files": listed})
        return
    print_table(["File", "Kind", ">Size"], ((*file[:2], size(file[2])) for file in files))
    print()
    say(
        f"Step {checkpoint.step} is a base and {count(deltas, 'delta')}: at most "
        f"{size(sum(file[2] for file in files))} to read, for "
        f"{size(plan.state_bytes(catalog, checkpoint))} of state.{_caveat(checkpoint)} "
        "Nothing was written."
    )
