"""Run by each process that a test starts. Full collections take over a third of torch's import."""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
