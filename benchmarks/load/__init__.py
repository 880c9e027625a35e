"""Measures a server under many trainers and readers, and its upload throughput."""
