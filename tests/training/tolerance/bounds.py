"""The bounds that docs/tolerance.md states, computed in float64 without the codec."""

import torch

from tests.helpers import assert_same


def assert_within(restored, saved, bound):
    """Each value has the saved bits, or is finite and nearer than its bound. Count the latter."""
    assert (restored.dtype, restored.shape) == (saved.dtype, saved.shape)
    bits = torch.int32 if saved.dtype == torch.float32 else torch.int16
    changed = restored.view(bits) != saved.view(bits)
    assert ((restored.double() - saved.double()).abs() < bound)[changed].all()
    return int(changed.sum())


def assert_near_move(restored, saved, before, tolerance):
    moves = (saved.float() - before.float()).double().nan_to_num(0, 0, 0)
    return assert_within(restored, saved, tolerance * moves.square().mean().sqrt())


def assert_near_moments(restored, saved, tolerance):
    v, true_v = restored["exp_avg_sq"].double(), saved["exp_avg_sq"].double()
    assert_same(restored["step"], saved["step"])
    assert not ((v <= 0) & (true_v > 0)).any()
    v_bound = torch.where(v > true_v, true_v, v) * min(2 * tolerance, 1)
    return assert_within(
        restored["exp_avg"], saved["exp_avg"], tolerance / 2 * true_v.sqrt()
    ) + assert_within(restored["exp_avg_sq"], saved["exp_avg_sq"], v_bound)


def assert_near(restored, saved, before, tolerance):
    """For a state of a model and an optimizer over all its parameters. Count the inexact values."""
    inexact = sum(
        assert_near_move(restored["model"][name], weight, before["model"][name], tolerance)
        for name, weight in saved["model"].items()
    )
    for at, own in saved["optimizer"]["state"].items():
        theirs, old = (side["optimizer"]["state"][at] for side in (restored, before))
        if "exp_avg_sq" in own:
            inexact += assert_near_moments(theirs, own, tolerance)
        elif "momentum_buffer" in own:
            momenta = (side["momentum_buffer"] for side in (theirs, own, old))
            inexact += assert_near_move(*momenta, tolerance)
        else:
            assert_same(theirs, own)
    assert_same(restored["optimizer"]["param_groups"], saved["optimizer"]["param_groups"])
    return inexact
