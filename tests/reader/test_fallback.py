"""A resume reads damage once, warns once, and goes to the newest checkpoint that is intact."""

import logging
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import wdcp
from tests import forks
from tests.helpers import catalog, replays
from tests.reader.test_damage import flip
from tests.repository.runs import Trainer, resumed, state_at, train
from wdcp.reader.parts import reading
from wdcp.repository.client import Run
from wdcp.training.restore import resume


def rot(place, step, name, rank=0):
    """Corrupt the chunk of one tensor that this step stored."""
    with Run.open(place.url) as run, reading(run, lambda head: head.catalog.timeline) as reader:
        (checkpoint,) = (ckpt for ckpt in reader.checkpoints if ckpt.step == step)
        part = reader.open(checkpoint.parts[rank])
        (pieces,) = (pieces for pieces in part.bundles if pieces[0].name == name)
        (record,) = part.records(pieces, range(1))
    assert record.part == checkpoint.parts[rank]
    flip(Path(place.files, "parts", record.part), record.offset + record.size // 2)


@pytest.fixture
def tried(monkeypatch):
    """The steps that resumes have begun to read."""
    steps, open_own_part = [], resume._open_own_part

    def noting(reader, ranks):
        steps.append(reader.checkpoints[0].step)
        return open_own_part(reader, ranks)

    monkeypatch.setattr(resume, "_open_own_part", noting)
    return steps


@pytest.mark.parametrize("damage", ["chunk", "file"])
def test_the_deltas_of_a_rotten_base_are_not_tried(on_disk, tried, caplog, damage):
    train(on_disk.url, range(1, 10), max_replay=4)
    wdcp.rollback(on_disk.url, 8)  # A server would answer for step 9 from memory.
    assert [replays(on_disk.url)[step] for step in (5, 6, 8)] == [4, 0, 2]
    if damage == "chunk":
        rot(on_disk, 6, "weights")
    else:
        Path(on_disk.files, "parts", catalog(on_disk.url).timeline[5].parts[0]).unlink()

    assert resumed(on_disk.url) == (5, 0)
    assert tried == [8, 5]
    (warning,) = caplog.messages
    assert warning.startswith("Cannot resume from steps 6-8. parts/")


def test_a_base_that_points_at_only_the_good_chunks_of_a_damaged_part_is_kept(on_disk, tried):
    train(on_disk.url, range(1, 7), max_replay=2)
    wdcp.rollback(on_disk.url, 5)
    held = catalog(on_disk.url)
    assert held.parts[held.timeline[3].parts[0]].sources == held.timeline[0].parts
    rot(on_disk, 1, "weights")
    rot(on_disk, 5, "weights")

    assert resumed(on_disk.url) == (4, 0)
    assert tried == [5, 4]


def test_a_delta_that_stores_a_damaged_tensor_afresh_is_kept(on_disk, tried):
    state = {}
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        for step in range(1, 6):
            state.update(state_at(step), grown=np.arange(1000 if step < 3 else 2000))
            checkpoints.save(step)
            checkpoints.wait()
    wdcp.rollback(on_disk.url, 4)
    assert replays(on_disk.url)[3] == 2
    rot(on_disk, 1, "grown")
    rot(on_disk, 4, "weights")

    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        assert checkpoints.resume() == 3
    assert tried == [4, 3]


def fall_back_on_two_ranks(place):
    dist.init_process_group("gloo")
    train(place.url, range(1, 10), max_replay=4)
    dist.barrier()
    if dist.get_rank() == 0:
        wdcp.rollback(place.url, 8)
        rot(place, 8, "weights", rank=0)
        rot(place, 6, "weights", rank=1)
    dist.barrier()
    logging.getLogger("wdcp").addHandler(log := BufferingHandler(100))
    with Trainer(place.url) as trainer:
        assert trainer.resume() == 5
    (warning,) = log.buffer
    assert warning.getMessage().startswith("Cannot resume from steps 6-8.")
    dist.barrier()


@pytest.mark.slow
def test_ranks_fall_back_together_past_the_damage_of_all(on_disk):
    assert forks.launch(fall_back_on_two_ranks, on_disk, ranks=2) == [0, 0]
