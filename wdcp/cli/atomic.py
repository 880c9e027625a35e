"""Writes output files and folders atomically, so that they appear complete or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from wdcp.errors import StorageError, UsageError


@contextmanager
def atomic_file(output: Path, force: bool) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `output` if the block succeeds."""
    with _scratch_folder(output) as scratch:
        check_file(output, force)
        yield scratch / output.name
        sync(scratch / output.name)
        check_file(output, force)
        (scratch / output.name).replace(output)


@contextmanager
def atomic_folder(output: Path, force: bool, replaceable: Sequence[str]) -> Iterator[Path]:
    """Like `atomic_file`, for a folder. `force` replaces only files that match `replaceable`."""
    target = Path(os.path.realpath(output))
    with _scratch_folder(target, shown=output) as scratch:
        _check_folder(output, force, replaceable)
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        for path in (*new.iterdir(), new):
            sync(path)
        _check_folder(output, force, replaceable)
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextmanager
def _scratch_folder(output: Path, shown: Path | None = None) -> Iterator[Path]:
    scratch = output.parent / f".wdcp-{secrets.token_hex(4)}"
    with explaining_write_errors(shown or output):
        scratch.mkdir(parents=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def explaining_write_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {output}: {error.strerror or error}. Check its folder and the room left."
        ) from error


def check_file(output: Path, force: bool) -> None:
    if output.is_dir():
        raise UsageError(f"{output} is a folder. Name a file to write.")
    if os.path.lexists(output) and not force:
        raise _exists(output)


def _check_folder(output: Path, force: bool, replaceable: Sequence[str]) -> None:
    if not os.path.lexists(output):
        return
    if not output.is_dir():
        raise UsageError(f"{output} is a file. Name a folder to write.")
    if output.samefile("."):
        raise UsageError(f"{output} is the current folder, and cannot be replaced. Name a new one.")
    existing = sorted(output.iterdir())
    for path in existing:
        if path.is_dir() or not any(fnmatchcase(path.name, glob) for glob in replaceable):
            raise UsageError(f"{output} holds {path.name}, which would be lost. Name a new folder.")
    if existing and not force:
        raise _exists(output)


def _exists(output: Path) -> UsageError:
    return UsageError(f"{output} exists. Pass --force to overwrite it, or choose another name.")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
