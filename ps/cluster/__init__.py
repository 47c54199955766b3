"""Places, starts and restarts the coordinator and the shards on Ray."""
