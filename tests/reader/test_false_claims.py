"""Small files that claim huge states are refused by every reader, and real huge states are not."""

import json
import os
import resource
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

import wdcp
from tests.helpers import ROOT, verified
from tests.repository.fuzzer import packed
from tests.repository.runs import BareWriter, part_bytes
from wdcp.codec import chunks
from wdcp.codec.chunks import CHUNK_ELEMENTS
from wdcp.format import limits
from wdcp.format.part import Bundle, Chunk, Index, Piece, read_index, read_summary
from wdcp.format.records import seal
from wdcp.repository.url import open_repository

# One real chunk: a mebibyte of zeros.
RECIPE, BODY = [["whole", [0], bytes(4)]], bytes(2)
DIGEST = chunks.digest([np.zeros(CHUNK_ELEMENTS, np.uint32)])
RECORD = 0, 0, 0, len(BODY), DIGEST
PART = "0-0123456789abcdef-1-r0-a0.part"


def claiming(count, record=RECORD, dtype="float32", copies=1):
    """An index that repeats one record for `count` chunks."""
    records = msgspec.Raw(b"\xdd" + count.to_bytes(4) + msgspec.msgpack.encode(record) * count)
    bundle = [[["x", dtype, [count * CHUNK_ELEMENTS]]], records]
    root = ["dict", "state", ["dict", "x", ["numpy.array", ["tensor", "x"]]], "random", ["dict"]]
    fields = {"tree": root, "chunk_elements": CHUNK_ELEMENTS, "recipes": [RECIPE]}
    return packed(fields | {"bundles": [bundle] * copies})


CLAIMS = {
    "100 MB in one chunk": (lambda: claiming(100), "share stored bytes"),
    "1 TB in one chunk": (lambda: claiming(1 << 20), "too small to hold"),
    "1 TB in one bundle": (lambda: claiming(1 << 10, None, copies=1 << 10), "twice"),
    "50 TB unchanged": (lambda: claiming(50 << 20, None), "bytes of state"),
    "too many chunks": (lambda: claiming(limits.MAX_CHUNKS + 1, None, "uint8"), "number of chunks"),
}


def store(url, index):
    with closing(open_repository(url)) as repository:
        writer = BareWriter(repository)
        writer.save(1, index, BODY)
        writer.save(2, index, BODY)


def read_in_every_way(scratch, *urls):
    """Run under a memory cap. Print each reader's error, and how many chunks were decoded."""
    from wdcp.cli import app

    def resume(url):
        with wdcp.Checkpointer(url, {"x": np.zeros(1, np.float32)}) as checkpoints:
            checkpoints.resume()

    def command(name, *rest):
        return lambda url: app([name, url, *rest], standalone_mode=False)

    def verify(url):
        raise wdcp.DamagedError(" ".join(one.problem for one in verified(url).damaged.values()))

    readers = [wdcp.load, resume, verify, command("show"), command("diff", "1", "2")]
    readers += [command("copy", f"{scratch}/copy"), command("restore", "-o", f"{scratch}/out.pt")]
    decoded, errors = [], {url: [] for url in urls}
    chunks.decode = lambda *_: decoded.append(1)
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + (300 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    for url in urls:
        for read in readers:
            with pytest.raises(wdcp.DamagedError) as caught:
                read(url)
            errors[url].append(str(caught.value))
            del caught
    print(json.dumps({"decoded": len(decoded), "errors": errors}))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_every_reader_refuses_a_false_claim_under_a_memory_cap(on_disk, tmp_path):
    problems = {}
    for number, (make, problem) in enumerate(CLAIMS.values()):
        store(url := f"{on_disk.url}/{number}", make())
        problems[url] = problem
    result = subprocess.run(
        [sys.executable, "-m", __name__, tmp_path, *problems],
        cwd=ROOT,
        env=os.environ | {"WDCP_THREADS": "1", "MALLOC_ARENA_MAX": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    outcome = json.loads(result.stdout)
    assert outcome["decoded"] == 0
    for url, problem in problems.items():
        assert [problem in error for error in outcome["errors"][url]] == [True] * 7


def test_the_chunk_that_those_claims_repeat_is_real(on_disk):
    store(on_disk.url, claiming(1))
    assert np.array_equal(wdcp.load(on_disk.url)["x"], np.zeros(CHUNK_ELEMENTS))


def test_a_server_does_not_decode_a_repeated_chunk_for_its_cache(server):
    class Upload:
        name, parent_name, state_bytes = PART, None, 0

    with closing(open_repository(server.url("repeated"))) as repository:
        data = part_bytes(PART, BODY, claiming(2))
        with pytest.raises(wdcp.errors.BaseRequiredError, match="share stored bytes"):
            repository.upload_and_cache(Upload, [data], compact=False)


def test_planning_to_read_a_huge_shard_takes_no_memory(folder):
    rows = 1 << 26
    piece = ["x", "uint8", [rows, 2], [[0, 0], [rows, 1]]]
    root = ["dict", "state", ["dict", "x", ["tensor", "x"]]]
    fields = {"tree": root, "chunk_elements": 1 << 20, "recipes": []}
    store(folder, packed(fields | {"bundles": [[[piece], [None] * 64]]}))
    tracemalloc.start()
    try:
        assert not verified(folder).intact
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [2, 256, 1 << 16])
@pytest.mark.parametrize("source", [0, 1])
def test_the_index_of_many_equal_chunks_is_within_the_limits(size, source):
    """This is what a writer makes of 50 GB of zeros, or of a base that points at them."""
    records = [Chunk(0, source, number * size, size, DIGEST) for number in range(50_000)]
    bundle = Bundle((Piece("x", "float32", (len(records) * CHUNK_ELEMENTS,)),), records)
    index = Index(None, CHUNK_ELEMENTS, [()], [bundle])
    data = part_bytes(PART, b"", seal(index), sources=(PART.replace("-1-", "-0-"),))

    def read(offset, size):
        return data[offset : offset + size]

    assert read_index(read_summary(PART, len(data), read)[0], read) == index


if __name__ == "__main__":
    read_in_every_way(*sys.argv[1:])
