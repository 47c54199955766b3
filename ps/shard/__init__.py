"""A shard as a state machine, in plain objects with no sockets or Ray."""
