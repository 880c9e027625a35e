"""Saving every step to a fast folder, from which the run's own store is brought up to date."""
