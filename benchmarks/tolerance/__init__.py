"""What a tolerance saves, and what it does to training: `python -m benchmarks.tolerance --help`."""
