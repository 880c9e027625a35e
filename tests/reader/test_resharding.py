"""The format holds one part for each rank, and readers put the pieces together."""

import numpy as np
import pytest
import safetensors.numpy

import wdcp
from tests.helpers import assert_same, cli, verified
from wdcp.codec.encoder import Parent, PartEncoder
from wdcp.codec.snapshot import Arrays, Snapshot
from wdcp.codec.workers import Workers
from wdcp.format.names import SaveId, part_name
from wdcp.format.part import Box, Piece
from wdcp.history.changes import Save
from wdcp.repository.client import Run

WHOLE = np.random.default_rng(0).standard_normal((301, 700), np.float32)
TOP, LEFT, RIGHT = Box((0, 0), (100, 700)), Box((100, 0), (201, 333)), Box((100, 333), (201, 367))
EMPTY = Box((301, 0), (0, 700))


def snapshot(rank, box):
    share = WHOLE[
        tuple(slice(at, at + side) for at, side in zip(box.offset, box.shape, strict=True))
    ]
    arrays = {
        Piece("shared", "float32", WHOLE.shape, box): share,
        Piece("own", "int32", (2,)): np.int32([rank, 7]),
    }
    leaves = [
        node for name in ("shared", "own") for node in (name, ["numpy.array", ["tensor", name]])
    ]
    bundles = {(piece,): Arrays([value.ravel().view(np.uint32)]) for piece, value in arrays.items()}
    return Snapshot(["dict", "state", ["dict", *leaves], "random", ["dict"]], bundles)


def save_from_ranks(url, boxes):
    save = SaveId(0, "0" * 16, 1)
    with Run.open(url) as run, Workers() as workers:
        parts = [
            PartEncoder(part_name(save, rank, 0), snapshot(rank, box), Parent(), workers)
            for rank, box in enumerate(boxes)
        ]
        for part in parts:
            run.upload(lambda part=part: part)
        run.commit(Save(save, 1, tuple(part.name for part in parts), 0, {}, {}))


def test_uneven_and_empty_pieces_make_a_whole_tensor(on_disk, tmp_path):
    save_from_ranks(on_disk.url, [TOP, LEFT, EMPTY, RIGHT])
    cli("restore", on_disk.url, "-o", tmp_path / "whole.safetensors", check=True)

    expected = {"shared": WHOLE, "own": np.int32([0, 7])}
    assert_same(wdcp.load(on_disk.url), expected)
    assert_same(safetensors.numpy.load_file(tmp_path / "whole.safetensors"), expected)
    assert not verified(on_disk.url).damaged


def test_a_tensor_that_the_pieces_do_not_cover_is_an_error(folder):
    save_from_ranks(folder, [TOP, LEFT])

    with pytest.raises(wdcp.DamagedError, match="'shared' is in no part"):
        wdcp.load(folder)
