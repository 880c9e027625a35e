"""DeepSpeed's engine, saved under the model's own parameter names and shapes."""

from typing import Any

from wdcp.training.adapters.base import is_instance
from wdcp.training.adapters.torch.deepspeed.engine import EngineView


def view_of(value: Any) -> EngineView | None:
    is_engine = is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")
    return EngineView(value) if is_engine else None
