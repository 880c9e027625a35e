"""The training side of wdcp. `checkpointer.py` is the place to start."""
