"""The records that wdcp stores, and their validation. `docs/format.md` specifies them."""
