"""Limits on concurrent calls, idle clients, the size of a run, and memory."""
