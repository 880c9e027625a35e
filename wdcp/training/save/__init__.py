"""From a live state to a commit. `saver.py` is the place to start."""
