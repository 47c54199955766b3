"""Places, starts and restarts the coordinator and the shards on Ray.

    launcher -> supervisor -> Ray driver -> coordinator, shard and runner actors

The launcher is the user's process and never imports Ray. The supervisor outlives everything
below it and cleans up. The driver owns every actor, so the shards survive a restart of the
coordinator, and no actor outlives the driver.
"""

from ps.cluster.launcher import Cluster, launch

__all__ = ["Cluster", "launch"]
