"""Tests of what only a GPU shows. `make gpu-check` runs them without any `conftest.py`."""

import pytest
import torch

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NEEDS_TWO_GPUS = pytest.mark.skipif(
    torch.cuda.device_count() < 2, reason="needs a GPU, and another"
)
