"""Decides which files are garbage. It is safe with a stale catalog, and spares foreign files."""

from collections.abc import Sequence

from wdcp.format import names
from wdcp.format.catalog import Catalog
from wdcp.history.changes import may_commit

# The newest commit defines the run. The ones before it are fallbacks in case it is damaged.
COMMITS_KEPT = 3


def part_is_garbage(file: str, catalog: Catalog) -> bool:
    if file in catalog.parts or not (parsed := names.parse_part(names.finished_name(file))):
        return False
    # A part that could still be committed may belong to a save in progress.
    return parsed[0].after < catalog.epoch and not may_commit(parsed[0], catalog)


def part_is_uncommitted(file: str, catalog: Catalog) -> bool:
    """Whether this is a finished part that its writer, if it is alive, could still commit."""
    parsed = names.parse_part(file)
    return parsed is not None and file not in catalog.parts and may_commit(parsed[0], catalog)


def is_unfinished(file: str) -> bool:
    """Whether this is a temporary part or commit. If one is deleted, its writer tries again."""
    finished = names.finished_name(file)
    return finished != file and bool(names.parse_part(finished) or names.commit_number(finished))


def commit_is_garbage(file: str, catalog: Catalog) -> bool:
    finished = names.finished_name(file)
    number = names.commit_number(finished)
    return number is not None and number <= catalog.number - COMMITS_KEPT * (file == finished)


def is_false_fallback(number: int, present: Sequence[int]) -> bool:
    """Whether a commit that was just written may have reused the number of a deleted fallback.

    Fallbacks are deleted early on a full disk, and the commit before this one is then gone too.
    """
    return 0 < max(present, default=0) - number < COMMITS_KEPT and number - 1 not in present


def marker_is_garbage(file: str) -> bool:
    return names.finished_name(file) == names.MARKER != file


def lease_is_garbage(file: str, now: float) -> bool:
    expiry = names.lease_expiry(names.finished_name(file))
    return expiry is not None and expiry < now
