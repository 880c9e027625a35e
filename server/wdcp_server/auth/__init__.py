"""Authentication and authorisation: TLS certificates and bearer tokens."""
