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


def assert_near_factor(restored, saved, tolerance):
    assert not ((restored <= 0) & (saved > 0)).any()
    smaller = torch.where(restored > saved, saved, restored).double()
    return assert_within(restored, saved, smaller * min(2 * tolerance, 1))


def assert_near_state(restored, saved, before, tolerance, roles):
    """`roles` has the keys of the moments, by role. The rest must be exact. Count by role."""
    role_of, inexact = {key: role for role, key in roles.items()}, {}
    for key, value in saved.items():
        match role := role_of.get(key):
            case "first":
                bound = tolerance / 2 * saved[roles["second"]].double().sqrt()
                inexact[role] = assert_within(restored[key], value, bound)
            case "second" | "maximum":
                inexact[role] = assert_near_factor(restored[key], value, tolerance)
            case "momentum":
                inexact[role] = assert_near_move(restored[key], value, before[key], tolerance)
            case None:
                assert_same(restored[key], value)
    return inexact


def assert_near(restored, saved, before, tolerance):
    """For a state of a model and an optimizer over all its parameters. Count the inexact values."""
    inexact = sum(
        assert_near_move(restored["model"][name], weight, before["model"][name], tolerance)
        for name, weight in saved["model"].items()
    )
    for at, own in saved["optimizer"]["state"].items():
        theirs, old = (side["optimizer"]["state"][at] for side in (restored, before))
        second = "square_avg" if "square_avg" in own else "exp_avg_sq"
        roles = {"first": "exp_avg", "second": second, "maximum": "max_exp_avg_sq"}
        roles["momentum"] = "momentum_buffer"
        inexact += sum(assert_near_state(theirs, own, old, tolerance, roles).values())
    assert_same(restored["optimizer"]["param_groups"], saved["optimizer"]["param_groups"])
    return inexact
