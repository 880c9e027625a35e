"""The wdcp checkpoint server: gRPC in front of a store. All truth is in the store."""
