"""Arrays to bytes and back. A wrong prediction costs bytes, never correctness."""
