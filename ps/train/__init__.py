"""The trainer behind `shardwell train` and `shardwell predict`."""
