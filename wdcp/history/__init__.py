"""Pure functions over catalogs: which parts to read, what a commit changes, and what to keep."""
