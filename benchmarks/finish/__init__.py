"""The time to finish a training job under kills. `docs/performance.md` gives the method."""
