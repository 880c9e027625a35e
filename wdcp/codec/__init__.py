"""Encodes arrays as bytes and back. A wrong prediction makes them larger, never incorrect."""
