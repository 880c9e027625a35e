"""Measures what following a run through a server costs, in bytes and in the time of saves."""
