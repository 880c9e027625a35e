"""Choosing devices for the saved tensors that are handed to the script, and not copied in place.

A checkpoint records only each tensor's kind of device, such as `cuda`. Which device of that kind is
taken from the live state, because a rank may be reading what another rank saved.
"""

from collections.abc import Iterable
from typing import Any

from wdcp.training.adapters.base import is_instance


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def choose_device(live: Any | None, saved_kind: str | None, in_use: Iterable[Any]) -> Any | None:
    """Return the device for a saved tensor, or None to leave it on the CPU.

    `live` is the device of the tensor that it replaces, if there is one. `in_use` has the devices
    of the live state. The meta device does not count, since it can hold no values.
    """
    candidates = (live, *(device for device in in_use if device.type == saved_kind))
    return next((device for device in candidates if device and device.type != "meta"), None)


class Devices:
    """Moves saved tensors from the CPU, where they are decoded, to where the script needs them."""

    def __init__(self, live_values: Iterable[Any] = ()) -> None:
        self._in_use = dict.fromkeys(value.device for value in live_values if is_tensor(value))
        # Each saved tensor that was not on the CPU, with its kind of device, by its id.
        self._saved_on: dict[int, tuple[Any, str]] = {}

    def record(self, saved: Any, kind: str) -> None:
        self._saved_on[id(saved)] = saved, kind

    def move(self, saved: Any, live: Any) -> Any:
        """Return a saved tensor on its device. `live` is whatever stands in its place now."""
        _, kind = self._saved_on.get(id(saved), (None, None))
        device = choose_device(live.device if is_tensor(live) else None, kind, self._in_use)
        return saved if device in (None, saved.device) else saved.to(device)
