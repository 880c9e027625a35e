"""Copying from a GPU: pinned buffers, the side stream, and captured optimizer steps."""

import gc
import mmap
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch

import wdcp
from tests.helpers import ROOT, assert_same, saved_form
from tests.training.gpu import NEEDS_GPU, NEEDS_TWO_GPUS
from wdcp.training.adapters.torch import buffers
from wdcp.training.save.snapshots import DeferredCopy

GPU = torch.device("cuda:3")
# Just over a power of two, which torch's allocator would nearly double.
SIZE = (2 << 20) + 4


@pytest.fixture
def cuda():
    """A stand-in for `torch.cuda`, which records its calls."""
    with mock.patch.object(torch, "cuda") as fake:
        fake.cudart().cudaHostRegister.return_value = 0
        fake.reset_mock()
        yield fake


def test_a_large_buffer_is_pinned_at_its_size_until_its_last_view_is_dropped(cuda):
    view = torch.from_numpy(buffers.pinned_bytes(SIZE, GPU).view(np.uint32).view(np.uint8))[4:]
    address, runtime = view.data_ptr() - 4, cuda.cudart()
    gc.collect()

    assert address % mmap.PAGESIZE == 0
    runtime.cudaHostRegister.assert_called_once_with(address, SIZE, 1)
    runtime.cudaHostUnregister.assert_not_called()
    del view
    runtime.cudaHostUnregister.assert_called_once_with(address)
    assert cuda.device.call_args_list == [mock.call(GPU)] * 2


def test_a_forked_child_does_not_unpin(cuda):
    cuda.is_initialized.return_value = False
    buffers.pinned_bytes(SIZE, GPU)

    cuda.is_initialized.assert_called_once()
    cuda.cudart().cudaHostUnregister.assert_not_called()


def test_torch_allocates_what_cuda_will_not_register(cuda):
    cuda.cudart().cudaHostRegister.return_value = 801
    pinned = torch.empty(SIZE, dtype=torch.uint8)
    with (
        mock.patch.object(torch, "ones", side_effect=RuntimeError("not supported")) as kernel,
        mock.patch.object(torch, "empty", return_value=pinned) as empty,
    ):
        assert buffers.pinned_bytes(SIZE, GPU).ctypes.data == pinned.data_ptr()

    assert kernel.called
    assert empty.call_args.kwargs["pin_memory"]
    cuda.cudart().cudaHostUnregister.assert_not_called()


def test_the_save_thread_selects_its_device_before_any_other_cuda_call(cuda):
    copier = buffers.copier([mock.Mock(device=GPU)])
    cuda.reset_mock()
    with copier:
        assert cuda.mock_calls[:2] == [mock.call.set_device(GPU), mock.call.Stream(GPU)]


@NEEDS_GPU
def test_a_large_buffer_is_really_pinned_and_can_be_pinned_again():
    source = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
    for _ in range(3):  # A new mapping is likely to get the address of the last one.
        words = buffers.pinned_bytes(SIZE, source.device)
        buffer = torch.from_numpy(words).copy_(source, non_blocking=True)
        torch.cuda.synchronize()

        assert buffer.is_pinned()
        assert isinstance(words.base, memoryview), "CUDA refused to register the memory."
        assert_same(buffer, source)
        del words, buffer


@NEEDS_TWO_GPUS
def test_an_overlapped_save_opens_no_context_on_another_gpu(tmp_path):
    script = """
import gc, sys, torch, wdcp
torch.cuda.set_device(1)
model = torch.nn.Linear(1024, 1024, device="cuda")
state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
with wdcp.Checkpointer(sys.argv[1], state, overlap=True) as checkpoints:
    for _ in checkpoints.steps(3):
        model(torch.ones(1024, device="cuda")).sum().backward()
        state["optimizer"].step()
gc.collect()
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, cwd=ROOT)


@pytest.fixture
def late_copy(monkeypatch):
    """The background copy waits until this event is set."""
    release, run = threading.Event(), DeferredCopy.run
    monkeypatch.setattr(DeferredCopy, "run", lambda late: release.wait() and run(late))
    return release


def test_a_capturable_group_is_copied_at_once(tmp_path, late_copy):
    captured, ordinary = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))
    optimizer = torch.optim.AdamW([{"params": [captured]}, {"params": [ordinary]}])
    (captured + ordinary).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["capturable"] = True  # A CPU cannot step such a group.
    state = {"captured": captured, "ordinary": ordinary, "optimizer": optimizer}
    expected = saved_form(state)
    with wdcp.Checkpointer(tmp_path, state, overlap=True) as checkpoints:
        checkpoints.save(1)
        # Like the replay of a graph, these writes fire no hook and bump no version.
        for tensor in (captured, *optimizer.state[captured].values(), ordinary):
            tensor.data.add_(1)
        late_copy.set()

    # The change to the other group shows that the background copy did come after the writes.
    assert_same(wdcp.load(tmp_path), expected | {"ordinary": ordinary})


@NEEDS_GPU
@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_replaying_a_captured_step_does_not_tear_an_overlapped_save(tmp_path, late_copy, kernel):
    model = torch.nn.Linear(1024, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True, **{kernel: True})
    model(torch.randn(8, 1024, device="cuda")).square().mean().backward()
    optimizer.step()  # This makes the moments, which a capture must not do.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    graph.replay()
    expected = saved_form(state)
    with wdcp.Checkpointer(tmp_path, state, overlap=True) as checkpoints:
        checkpoints.save(1)
        graph.replay()
        torch.cuda.synchronize()
        late_copy.set()

    assert not torch.equal(model.weight, expected["model"]["weight"])
    assert_same(wdcp.load(tmp_path), expected)


@NEEDS_GPU
def test_overlap_on_a_side_stream_saves_the_values_at_the_save(tmp_path):
    model = torch.nn.Linear(4096, 4096).cuda()
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}
    expected = {}
    with wdcp.Checkpointer(tmp_path, state, overlap=True) as checkpoints:
        for step in checkpoints.steps(4):
            model(torch.randn(4096, 4096, device="cuda")).square().mean().backward()
            state["optimizer"].step()
            expected[step + 1] = saved_form(state)
    for step, saved in expected.items():
        assert_same(wdcp.load(tmp_path, step), saved)


@NEEDS_GPU
def test_cuda_training_resumes_bit_for_bit(tmp_path):
    def train(url, total, seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout()).cuda()
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}
        with wdcp.Checkpointer(url, state) as checkpoints:
            for _ in checkpoints.steps(total):
                model.zero_grad()
                model(torch.randn(8, 512, device="cuda")).square().mean().backward()
                state["optimizer"].step()
        return saved_form(state)

    train(tmp_path / "broken", 3, seed=0)
    assert_same(train(tmp_path / "broken", 6, seed=1), train(tmp_path / "unbroken", 6, seed=0))
