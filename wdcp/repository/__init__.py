"""Where a run lives: one interface, on a store and over gRPC."""
