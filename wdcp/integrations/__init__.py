"""One module for each training framework. The names in each module's `__all__` are public."""
