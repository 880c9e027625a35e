"""Files with valid digests and invalid content."""

import json
import os
import subprocess
import sys
import tracemalloc

import msgspec
import pytest
import zstandard

import wdcp
from tests.helpers import ROOT, verified
from tests.repository.fuzzer import packed, sealed, unpacked
from tests.repository.runs import BareWriter, resumed, train
from wdcp.format import limits
from wdcp.format.catalog import read_catalog
from wdcp.format.records import Hasher
from wdcp.repository.url import open_repository


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_mutated_files_are_read_or_refused_within_a_memory_cap(folder):
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-m", "tests.repository.fuzzer", folder, "25", "0"],
        cwd=ROOT,
        # Each thread's arena would count against the cap.
        env=os.environ | {"WDCP_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for target, counts in json.loads(result.stdout).items():
        assert counts.keys() == ({"read"} if target == "lease" else {"read", "refused"}), target


def index(*, tree=None, name="x", shape=(1,), pieces=1, chunk_elements=1, chunks=(None,), copies=1):
    bundle = [[[name, "uint8", shape]] * pieces, chunks]
    return packed(
        {
            "tree": ["dict", "state", ["dict", "x", tree or ["tensor", name]]],
            "chunk_elements": chunk_elements,
            "recipes": [[]],
            "bundles": [bundle] * copies,
        }
    )


def nested(depth):
    return ["list", nested(depth - 1)] if depth else 0


def frame_declaring(size):
    return zstandard.FRAME_HEADER + b"\xe0" + size.to_bytes(8, "little") + b"\x01\x00\x00"


OVER_THE_LIMITS = {
    "record": (lambda: sealed(frame=frame_declaring(limits.MAX_RECORD_BYTES + 1)), "declares more"),
    "list": (lambda: sealed(b"\x81\xa4tree\xdd\x7f\xff\xff\xff"), "truncated"),
    "nesting": (lambda: index(tree=nested(4 * limits.MAX_NESTING)), "too deep"),
    "recursion": (lambda: sealed(b"\x81\xa4tree" + b"\x91" * 1_000_000 + b"\0"), "recursion"),
    "tensors": (lambda: index(copies=limits.MAX_TENSORS + 1), r"length <= .*bundles"),
    "name": (lambda: index(name="x" * (limits.MAX_NAME_LENGTH + 1)), "length <= 1024"),
    "dimensions": (lambda: index(shape=[1] * (limits.MAX_DIMENSIONS + 1)), "length <= 32"),
    "pieces": (lambda: index(pieces=limits.MAX_BUNDLE_PIECES + 1), "length <= 8"),
    "chunk": (lambda: index(chunk_elements=limits.MAX_CHUNK_ELEMENTS + 1), "chunk_elements"),
    "shape": (lambda: index(shape=[1 << 40, 1 << 40, 0], chunks=[]), "impossible shape"),
    "elements": (lambda: index(shape=[1 << 40]), "number of chunks"),
    "stored chunk": (lambda: index(chunks=[[0, 0, 0, 1 << 40, bytes(16)]]), "impossible size"),
}


@pytest.mark.parametrize("case", OVER_THE_LIMITS)
def test_a_part_that_declares_too_much_is_refused_before_much_is_allocated(folder, case):
    make, problem = OVER_THE_LIMITS[case]
    BareWriter(open_repository(folder)).save(1, make())
    load = wdcp.load
    tracemalloc.start()
    try:
        with pytest.raises(wdcp.DamagedError, match=problem):
            load(folder)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert len(verified(folder).damaged) == 1


def test_a_state_too_large_for_memory_is_a_named_error(folder, monkeypatch):
    def refuse(*_):
        raise MemoryError

    BareWriter(open_repository(folder)).save(1, index(shape=[1000], chunk_elements=1000))
    monkeypatch.setattr("wdcp.reader.decoder.allocate", refuse)
    with pytest.raises(wdcp.WdcpError, match="needs 1,000 bytes"):
        wdcp.load(folder)


def test_a_commit_of_enormous_size_is_damaged_and_is_not_read_whole(folder):
    train(folder, [1, 2])
    os.truncate(folder / f"commits/{2:012}.commit", 1 << 40)  # A hole, which takes no room.
    try:
        assert resumed(folder) == (1, 0)
    finally:
        os.truncate(folder / f"commits/{2:012}.commit", 0)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda commit: commit["settings"].update(max_replay=limits.MAX_REPLAY + 1), "max_replay"),
        (lambda commit: commit["checkpoints"][0].update(step=3), "out of order"),
        (lambda commit: commit["checkpoints"][0].update(id=2), "out of order"),
        (lambda commit: commit["checkpoints"][0]["parts"].extend(commit["parts"]), "two ranks"),
        (lambda commit: commit["checkpoints"].clear(), "no checkpoint"),
        (lambda commit: commit["parts"].popitem(), "without its parts"),
        (
            lambda commit: commit.update(parts=dict(reversed(commit["parts"].items()))),
            "parts that it",
        ),
        (lambda commit: commit["checkpoints"][0].update(parts=["../../elsewhere"]), "regex"),
        (
            lambda commit: commit["checkpoints"][0].update(
                metrics={str(value): 0.0 for value in range(limits.MAX_METRICS + 1)}
            ),
            "metrics",
        ),
    ],
)
def test_a_commit_that_makes_no_sense_is_damaged(folder, edit, problem):
    train(folder, [1, 2])
    commit = unpacked((folder / f"commits/{2:012}.commit").read_bytes())
    edit(commit)
    with pytest.raises(wdcp.DamagedError, match=problem):
        read_catalog(packed(commit))


def test_a_commit_from_a_later_release_is_not_taken_for_damage(folder):
    train(folder, [1, 2])
    content = b"wdcp\x03" + msgspec.msgpack.encode("anything")
    (folder / f"commits/{2:012}.commit").write_bytes(content + Hasher(content).digest())
    with pytest.raises(wdcp.VersionError, match="Upgrade"):
        resumed(folder)
