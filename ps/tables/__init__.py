"""A shard's embedding tables and dense slices. This package knows nothing of requests."""
