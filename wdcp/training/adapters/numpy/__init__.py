"""The adapter for NumPy. It also covers Python's own random generator."""

from wdcp.training.adapters.base import Adapter
from wdcp.training.adapters.numpy import arrays, objects, updates

ADAPTER = Adapter(arrays, objects, optimizers=updates)
