"""Pure functions over catalogs: what to read, what a change does, and what to keep."""
