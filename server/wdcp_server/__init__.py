"""The wdcp checkpoint server: a gRPC service that keeps all durable state in a store."""
