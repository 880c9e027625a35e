"""Access to a stored run: one interface, implemented on a store and over gRPC."""
