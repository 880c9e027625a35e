"""Decides which files are garbage. It is safe with a stale catalog, and spares foreign files."""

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


def commit_is_garbage(file: str, catalog: Catalog) -> bool:
    finished = names.finished_name(file)
    number = names.commit_number(finished)
    return number is not None and number <= catalog.number - COMMITS_KEPT * (file == finished)


def marker_is_garbage(file: str) -> bool:
    return names.finished_name(file) == names.MARKER != file


def lease_is_garbage(file: str, now: float) -> bool:
    expiry = names.lease_expiry(names.finished_name(file))
    return expiry is not None and expiry < now
