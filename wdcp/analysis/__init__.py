"""Examining stored runs: verification, comparison and tensor statistics."""
