"""Tensors of every dtype, view and layout come back with their bits."""

import numpy as np
import pytest
import torch
from torch import nn

import wdcp
from tests.helpers import assert_same, catalog, saved_form
from tests.training.state.trips import resume, save, save_base_and_delta

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta state|invariant checks)")

QUANTIZED = ("torch.qint", "torch.quint")
DTYPES = sorted(
    {one for one in vars(torch).values() if isinstance(one, torch.dtype)},
    key=str,
)
DTYPES = [one for one in DTYPES if not str(one).startswith(QUANTIZED)]


def noise(dtype, seed=0):
    """Bytes for a 64 by 64 tensor. As floats, many of them are NaNs with payloads."""
    data = np.random.default_rng(seed).integers(0, 256, (64, 64 * dtype.itemsize), np.uint8)
    data[:8, dtype.itemsize - 1 :: dtype.itemsize] = 0x7F
    return torch.from_numpy(data)


def holder(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arbitrary_bits_of_every_dtype_come_back(folder, dtype):
    def state(data):
        return {
            "dense": data.clone().view(dtype),
            "transposed": data.clone().view(dtype).t(),
            "module": holder(buffer=data.clone().view(dtype).t()),
            "expanded": data.clone().view(dtype)[:1].expand(3, 64),
            "scalar": data.clone().view(dtype)[0, 0],
            "empty": torch.empty(0, 3, dtype=dtype),
        }

    def bits(state):
        module = state["module"]
        buffer = module.buffer if isinstance(module, nn.Module) else module["buffer"]
        return {
            name: (one.dtype, one.shape, one.unsqueeze(-1).view(torch.uint8).numpy().tobytes())
            for name, one in (state | {"module": buffer}).items()
        }

    first, second = noise(dtype), noise(dtype)
    second[0] = noise(dtype, seed=1)[20]
    save_base_and_delta(folder, state(first), state(second))

    assert bits(wdcp.load(folder, 1)) == bits(state(first))
    assert bits(wdcp.load(folder, 2)) == bits(state(second))
    assert bits(resume(folder, state(noise(dtype, seed=2)))) == bits(state(second))


VIEWS = {
    "transposed": lambda x: x.transpose(0, 3),
    "sliced": lambda x: x[1:, ::2, :, 1:4],
    "expanded": lambda x: x[:1, :, :1].expand(3, -1, 5, -1),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "diagonal": lambda x: x.diagonal(),
    "overlapping": lambda x: x.unfold(3, 3, 1),
    "conjugated": lambda x: torch.complex(x, x + 1).conj(),
    "negated": lambda x: torch.complex(x, x + 1).conj().imag,
    "one_element": lambda x: x[0, 0, 0, :1].expand(1, 1),
    "no_element": lambda x: x[:0, :1].expand(0, 4, -1, -1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_comes_back_equal_and_the_live_one_keeps_its_layout(folder, view):
    def state(shift):
        def make():
            return view(torch.arange(4 * 4 * 8 * 8.0).reshape(4, 4, 8, 8) + shift)

        return {"plain": make(), "module": holder(buffer=make())}

    def layouts(state):
        tensors = state["plain"], state["module"].buffer
        return [(id(one), one.data_ptr(), one.stride(), one.is_conj()) for one in tensors]

    steady = {"steady": torch.ones(9)}
    save_base_and_delta(folder, state(0) | steady, state(1))
    live = state(2) | steady
    before = layouts(live)

    assert_same(wdcp.load(folder, 1), saved_form(state(0) | steady))
    assert_same(saved_form(resume(folder, live)), saved_form(state(1) | steady))
    assert layouts(live) == before


def test_tied_weights_are_stored_once_and_come_back_tied_under_both_names(on_disk):
    def tied():
        model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
        model[1].weight = model[0].weight
        return model

    model, fresh = tied(), tied()
    save(on_disk.url, {"model": model, "alias": model[0].weight.detach()})
    loaded = wdcp.load(on_disk.url)
    resume(on_disk.url, {"model": fresh})

    (part,) = catalog(on_disk.url).parts.values()
    assert part.size < 1.2 * model[0].weight.nbytes
    assert len({one.data_ptr() for one in (*loaded["model"].values(), loaded["alias"])}) == 1
    assert_same(loaded["model"], model.state_dict())
    assert fresh[0].weight is fresh[1].weight
    assert_same(fresh.state_dict(), model.state_dict())


def test_different_views_of_one_memory_are_not_taken_for_tied(folder):
    base = torch.randn(4, 4, dtype=torch.complex64)
    state = {"views": [base, base.t(), base.conj(), base[:2], base.view(torch.int64), base.real]}
    save(folder, state)
    assert_same(wdcp.load(folder), state)


SPARSE = {
    "coo": lambda x: x.to_sparse(),
    "uncoalesced": lambda x: torch.sparse_coo_tensor(
        x.nonzero().t().repeat(1, 2), x[x != 0].repeat(2), x.shape
    ),
    "hybrid": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
    "batched": lambda x: torch.stack([x, 2 * x]).to_sparse_csr(),
}


@pytest.mark.parametrize("sparsify", SPARSE.values(), ids=SPARSE)
@pytest.mark.parametrize("live_rows", [0, 8])
def test_a_sparse_tensor_comes_back_whatever_the_live_one_held(folder, sparsify, live_rows):
    def state(rows):
        dense = torch.arange(64.0).reshape(8, 8) % 3
        dense[rows:] = 0
        return {"plain": sparsify(dense), "module": holder(buffer=sparsify(dense))}

    def form(tensor):
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return tensor.layout, tensor._nnz(), coalesced, tensor.to_dense()

    steady = {"steady": torch.ones(9)}
    save_base_and_delta(folder, state(2) | steady, state(5))
    live = resume(folder, state(live_rows))

    assert_same(form(wdcp.load(folder, 1)["plain"]), form(state(2)["plain"]))
    for tensor in (wdcp.load(folder)["module"]["buffer"], live["plain"], live["module"].buffer):
        assert_same(form(tensor), form(state(5)["plain"]))


def test_an_entry_may_change_shape_dtype_and_library_between_saves(on_disk):
    values = [torch.ones(4), torch.zeros(4), np.ones(4, "f4"), np.zeros(4, "f4"), torch.ones(4)]
    values += [torch.ones(5), torch.ones(5, 1), torch.ones(5, 1).int(), None, torch.ones(0), 1.5]
    state = {"steady": torch.ones(9)}
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        for step, state["x"] in enumerate(values):
            checkpoints.save(step)

    for step, value in enumerate(values):
        assert_same(wdcp.load(on_disk.url, step)["x"], value)


def test_values_changed_right_after_save_returns_are_not_in_the_checkpoint(on_disk):
    frozen = nn.Linear(256, 256).requires_grad_(False)
    state = {"w": torch.zeros(1 << 18), "step": torch.tensor(0), "frozen": frozen}
    state |= {"array": np.zeros(9), "text": np.array(["a"]), "log": [[0]], "raw": bytearray(1)}
    expected = []
    with wdcp.Checkpointer(on_disk.url, state) as checkpoints:
        for step in range(4):
            expected.append(saved_form(state))
            checkpoints.save(step)
            for tensor in (state["w"], state["step"], state["array"], frozen.weight.data):
                tensor += 1
            state["text"][0] = step
            state["log"][0].append(step)
            state["raw"][0] += 1

    assert_same([wdcp.load(on_disk.url, step) for step in range(4)], expected)
