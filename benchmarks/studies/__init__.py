"""Measurements of Shardwell alone. Each returns findings, and runs as a job of its own."""
