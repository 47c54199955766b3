"""Keeps the copies of a shard alike. `replica` is the way in."""
