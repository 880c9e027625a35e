"""The training loop: which steps are saved, and when the loop stops."""
