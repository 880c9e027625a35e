"""wdcp beside its peers, on real training. `docs/performance.md` gives the method."""
