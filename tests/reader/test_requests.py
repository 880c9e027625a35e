"""Which requests a restore makes, and which of them it makes at once."""

import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import wdcp
from tests.helpers import assert_same, catalog, replays
from tests.repository.runs import resumed, state_at, train
from wdcp.codec.workers import Workers
from wdcp.reader.checkpoint import opened
from wdcp.repository.client import Run
from wdcp.repository.interface import Selection


def spy(method):
    return mock.patch.object(Run, method, autospec=True, side_effect=getattr(Run, method))


def save(url, **state):
    with wdcp.Checkpointer(url, state) as checkpoints:
        checkpoints.save(1)


def noise(size):
    return np.random.default_rng(0).integers(1 << 32, size=size // 4, dtype=np.uint32)


@pytest.mark.parametrize("restore", [wdcp.load, resumed])
def test_a_small_chain_takes_one_head_and_one_round_of_reads(on_disk, restore):
    train(on_disk.url, range(1, 18), window=17)
    assert replays(on_disk.url)[17] == 16
    read, parts, together = Run.read, [], threading.Barrier(17, timeout=60)

    def read_together(run, part, ranges):
        parts.append(part)
        together.wait()
        return read(run, part, ranges)

    with (
        mock.patch.object(Run, "read", read_together),
        spy("head") as head,
        spy("lease") as lease,
        spy("read_decoded") as read_decoded,
    ):
        restore(on_disk.url)

    assert sorted(parts) == sorted(catalog(on_disk.url).parts)
    assert (head.call_count, lease.call_count) == (1, 0)
    assert read_decoded.call_count == (on_disk.url != on_disk.files)


def test_a_large_part_is_read_on_more_threads_than_the_codec_has(folder, monkeypatch):
    save(folder, noise=(values := noise(24 << 20)))
    together = threading.Barrier(4, timeout=60)
    read = Run.read

    def read_together(run, part, ranges):
        if ranges[0][1] > 4 << 20:
            together.wait()
        return read(run, part, ranges)

    monkeypatch.setenv("WDCP_THREADS", "1")
    with mock.patch.object(Run, "read", read_together), spy("lease") as lease:
        assert_same(wdcp.load(folder)["noise"], values)
    assert lease.called


def test_reading_stays_a_bounded_way_ahead_of_decoding(folder, monkeypatch):
    save(folder, noise=noise(60 << 20))
    monkeypatch.setattr("wdcp.reader.read_ahead._READ_AHEAD_BYTES", 8 << 20)
    ahead, decoded = [], []
    with spy("read") as read, Run.open(folder) as run, Workers(1) as workers:

        def sink(name, at, words):
            decoded.append(words.nbytes)
            requested = sum(size for call in read.call_args_list for _, size in call.args[2])
            ahead.append(requested - sum(decoded))

        with opened(run, Selection()) as reader:
            reader.stream({"noise": None}, sink, workers)

    assert sum(decoded) == 60 << 20
    assert max(ahead) < 28 << 20


def test_a_base_comes_from_the_cache_only_if_it_is_no_smaller_as_stored(server):
    for name, values, is_cached in (
        ("noisy", noise(2 << 20), True),
        ("compressible", noise(2 << 20) & 0xFFFF, False),
    ):
        save(server.url(name), values=values)
        with spy("read_decoded") as read_decoded:
            assert_same(wdcp.load(server.url(name))["values"], values)
        assert read_decoded.called == is_cached


@pytest.mark.slow
def test_cached_kernels_load_without_numbas_setup_for_compiling(folder):
    train(folder, [1, 2])
    assert_same(wdcp.load(folder), state_at(2))
    script = "import sys, wdcp; wdcp.load(sys.argv[1]); print('numba.np.linalg' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "False\n"
