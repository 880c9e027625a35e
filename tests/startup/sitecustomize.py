"""Run by each process that a test starts."""

import atexit
import gc
import socket
import sys

# Accelerate imports DeepSpeed wherever it is installed, but that may run only in `tests.isolated`.
if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.modules["deepspeed"] = None

# Full collections take over a third of torch's import.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
