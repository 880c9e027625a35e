"""The `wdcp follow` command."""

import json
import os
import secrets
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wdcp.cli.atomic import atomic_file, check_file
from wdcp.cli.describe import checkpoint_json
from wdcp.cli.options import DEFAULT_TIMEOUT, AllowPickle, Exact, Timeout, Url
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
from wdcp.errors import UsageError
from wdcp.history.info import CheckpointInfo
from wdcp.repository.client import Run
from wdcp.repository.stores import local_path

if TYPE_CHECKING:
    from wdcp.interchange.exporter import Export


def follow(
    url: Url,
    output: Output = None,
    exact: Exact = False,
    only: Only = None,
    dtype: CastTo = None,
    folder_format: InFormat = None,
    max_shard_size: MaxShardSize = None,
    config: Config = None,
    embeddings: Embeddings = None,
    rank: Rank = 0,
    force: Force = False,
    allow_pickle: AllowPickle = False,
    _: Annotated[bool, typer.Option("--json", help="The output is JSON in any case.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Keep a folder or file at the newest step, and print a line of JSON after each update."""
    target = Target.parse(output, folder_format, max_shard_size, config, embeddings)
    _check_outside(target.path, url)
    exports = _exports(url, target, only or [], dtype, rank, timeout)
    with _quiet_exits(), _updating(target, force) as update, closing(exports):
        for record, export in exports:
            if exact and not record.exact:
                continue
            with update() as temporary:
                prefix = f"model-{record.step}-{secrets.token_hex(4)}"
                written = target.write(
                    export, temporary, allow_pickle=allow_pickle, shard_prefix=prefix
                )
            line = checkpoint_json(record) | {"output": str(target.path), "bytes": written}
            print(json.dumps(line, allow_nan=False), flush=True)


def _check_outside(output: Path, url: str) -> None:
    """A trainer refuses to begin a run in a folder that holds the output."""
    folder = local_path(url)
    if folder and Path(os.path.realpath(output)).is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{output} is within the run's own folder. Give -o a path outside {url}.")


def _exports(
    url: str, target: Target, only: Sequence[str], dtype: str | None, rank: int, timeout: float
) -> Generator[tuple[CheckpointInfo, "Export"], None, None]:
    """Yield each followed checkpoint, ready to write as `restore` would write it."""
    from wdcp.format import tree
    from wdcp.interchange.exporter import Export
    from wdcp.interchange.selection import weights_entry
    from wdcp.interchange.sources import InMemory, metadata_of, trained_weights
    from wdcp.reader.checkpoint import CheckpointReader
    from wdcp.reader.following.loop import updates, wait_for_run
    from wdcp.reader.following.source import Request
    from wdcp.reader.parts import reading

    trained: set[str] = set()
    if target.holds_model_alone:
        with Run.open(url, timeout=timeout) as run:
            head = wait_for_run(run)
            with reading(run, lambda head: head.catalog.timeline[-1:], head=head) as parts:
                first = CheckpointReader(parts, parts.checkpoints[0], rank)
                only, trained = only or weights_entry(first.state), trained_weights(first)
    # A .pt file keeps NumPy arrays out of bfloat16, so there the export does all the casting.
    request = Request(tuple(only), None if target.kind == "pt" else dtype, rank)
    with closing(updates(url, request, timeout=timeout)) as followed:
        for update in followed:
            metadata = metadata_of(update.record.step, update.record.tolerance)
            source = InMemory(tree.entries(update.state), update.arrays, metadata, trained)
            yield update.record, Export(source, only, dtype)


@contextmanager
def _updating(target: Target, force: bool) -> Iterator[Callable[[], AbstractContextManager[Path]]]:
    """Yield a function that opens a temporary path, which takes the target's place when closed."""
    from wdcp.cli.live_folder import live_folder

    if target.kind == "dcp":
        raise UsageError(
            "A DCP folder cannot be replaced while it is being read. Follow into a folder of "
            "safetensors, or write one step with `wdcp restore`."
        )
    if target.kind == "shards":
        with live_folder(target.path, force, target.configs) as folder:
            yield folder.update
    else:
        check_file(target.path, force)
        yield partial(atomic_file, target.path, force=True)


class _Terminated(KeyboardInterrupt):
    """SIGTERM. Everything that stops waiting for Ctrl-C also stops for this."""


@contextmanager
def _quiet_exits() -> Iterator[None]:
    """Clean up after Ctrl-C, SIGTERM or a closed pipe, and exit with a shell's status for it."""

    def terminate(*_: object) -> None:
        raise _Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt as error:
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    except BrokenPipeError:
        # Python flushes the unwritten line again as it exits, and would report that failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(128 + signal.SIGPIPE) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
