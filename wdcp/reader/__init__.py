"""Decodes stored checkpoints into arrays, for loading, verifying and exporting."""
