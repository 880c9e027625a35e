"""What wdcp stores, as data with its checks. `docs/format.md` is the same in prose."""
