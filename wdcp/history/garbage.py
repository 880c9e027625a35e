"""Which files can go. Each answer is safe from an out-of-date catalog too, and is never true of
a file that wdcp did not write."""

from wdcp.format import names
from wdcp.format.catalog import Catalog
from wdcp.history.changes import may_commit

# The newest commit is the truth. Those before it stand in if it is damaged.
COMMITS_KEPT = 3


def part_is_garbage(file: str, catalog: Catalog) -> bool:
    if file in catalog.parts or not (parsed := names.parse_part(names.finished_name(file))):
        return False
    # A part that could still be committed may be an upload in flight.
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
