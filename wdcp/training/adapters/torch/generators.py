"""torch's random generators: the global one of each device, and those in a state."""

from typing import Any

import torch
from torch import Generator, Tensor

# These backends start on first use, and have a generator for each of their devices.
_GPU_BACKENDS = ("cuda", "xpu")


def get_global() -> dict[str, Any]:
    """Return the states of the global generators. Every reader expects the first two keys."""
    states: dict[str, Any] = {"cpu": torch.get_rng_state(), "cuda": []}
    for name in _GPU_BACKENDS:
        # Asking for its states would start a backend that the job does not use.
        if (backend := getattr(torch, name)).is_initialized():
            states[name] = backend.get_rng_state_all()
    if torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def set_global(states: dict[str, Any]) -> None:
    """Set the global generators of those devices that this machine has."""
    torch.set_rng_state(states["cpu"])
    for name in _GPU_BACKENDS:
        if states.get(name) and (backend := getattr(torch, name)).is_available():
            # Before the backend starts, torch queues this call, and a queued `manual_seed` wins.
            backend.init()
            backend.set_rng_state_all(states[name][: backend.device_count()])
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


def build(device_name: str, state: Tensor) -> Generator | dict[str, Any]:
    """Return a saved generator, or plain data if this machine lacks its kind of device."""
    device = torch.device(device_name)
    try:
        generator = Generator(device)
    except RuntimeError:
        return {"device": device, "state": state}
    return generator.set_state(state)


def describe(value: Any) -> str:
    match value:
        case Generator(device=device) | {"device": torch.device() as device, "state": Tensor()}:
            return f"a Generator on {device.type}"
    return f"a {type(value).__name__}"
