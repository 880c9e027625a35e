"""From a checkpoint back to a live state. `resume.py` is the place to start."""
