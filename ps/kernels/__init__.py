"""Arithmetic on arrays: the backends, and the compiled loops of clients and shards."""
