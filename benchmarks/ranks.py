"""How a commit and a restore's planning grow with the ranks: `python -m benchmarks.ranks`.

The ranks are simulated in one process. Each uploads a real, small part: its rows of 16 tensors.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Workers
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Box, Piece
from wdcp.history.changes import Save
from wdcp.reader import decoder
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection
from wdcp.repository.store_backed import StoreBackedRepository
from wdcp.repository.stores import open_store
from wdcp.training.save.writer import parents_at

_NAMES = [f"layer{number}" for number in range(16)]
_WIDTH = 64


def _snapshot(rank: int, ranks: int, step: int) -> Snapshot:
    box, words = Box((rank, 0), (1, _WIDTH)), np.arange(_WIDTH, dtype=np.uint32) * 65_599 + step
    leaves = [node for name in _NAMES for node in (name, ["numpy.array", ["tensor", name]])]
    return Snapshot(
        ["dict", "state", ["dict", *leaves], "random", ["dict"]],
        {(Piece(name, "uint32", (ranks, _WIDTH), box),): Arrays([words]) for name in _NAMES},
    )


def measure(ranks: int, folder: Path, saves: int = 9) -> dict[str, tuple[float, int]]:
    """The median seconds and store requests of each stage."""
    store: Any = mock.Mock(wraps=open_store(str(folder)), root=str(folder))
    found: dict[str, list[tuple[float, int]]] = defaultdict(list)

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        store.reset_mock()
        started = time.perf_counter()
        yield
        found[name].append((time.perf_counter() - started, len(store.mock_calls)))

    parents, settings = [Parent()] * ranks, {"window": 2, "max_replay": 2, "keep_older": 0}
    with Run(StoreBackedRepository(store), str(folder)) as run, Workers() as workers:
        for step in range(saves):
            save, names = SaveId(0, "0" * 16, step), []
            for rank in range(ranks):
                snapshot = _snapshot(rank, ranks, step)
                part = PartEncoder(
                    part_name(save, rank, 0),
                    snapshot,
                    parents[rank] if step % 3 else Parent(),
                    workers,
                )
                run.upload(lambda part=part: part)  # type: ignore[misc]
                parents[rank] = Parent(part.chunks, {}, part.name, snapshot.bundles)
                names.append(part.name)
            with stage("commit"):
                catalog = run.commit(Save(save, step, tuple(names), 0, {}, settings))
                parents_at(catalog, catalog.timeline[-1], range(ranks))
        for _ in range(3):
            for name, planned in (("plan one rank", names[:1]), ("plan the whole", names)):
                with stage(name), opened(run, Selection()) as contents:
                    contents.plan(
                        dict.fromkeys(_NAMES, None if planned[1:] else Box((0, 0), (1, _WIDTH)))
                    )
                    for one in planned:
                        list(
                            decoder.chunk_chains(
                                contents.reader, one, contents.reader.open(one).bundles
                            )
                        )
    return {
        name: (
            statistics.median(one[0] for one in all_),
            statistics.median_low(one[1] for one in all_),
        )
        for name, all_ in found.items()
    }


if __name__ == "__main__":
    for count in (256, 1024):
        with tempfile.TemporaryDirectory() as scratch:
            for what, (seconds, requests) in measure(count, Path(scratch)).items():
                print(
                    f"{count:5} ranks  {what:15} {seconds:7.3f} s {requests:6} requests", flush=True
                )
