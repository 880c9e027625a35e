"""An in-memory cache of the newest decoded state of each run and rank."""
