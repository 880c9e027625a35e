"""The adapter for torch."""

from wdcp.training.adapters.base import Adapter
from wdcp.training.adapters.torch import distributed, objects, ranks, tensors, updates

ADAPTER = Adapter(tensors, objects, optimizers=updates, layout=distributed, ranks=ranks)
