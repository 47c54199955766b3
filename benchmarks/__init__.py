"""Shardwell's measurements. `python -m benchmarks --help` lists them."""
