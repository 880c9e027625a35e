"""Following a run: one loop, over a source that replays deltas or receives a server's pushes."""
