"""A shard's write-ahead log, and the snapshots that it is compacted into."""
