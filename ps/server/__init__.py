"""Shards and the coordinator, as plain objects with no sockets, threads or Ray."""
