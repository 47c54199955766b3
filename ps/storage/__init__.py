"""The files: each shard's log and snapshots, checkpoints, and exports."""
