"""Places, starts and restarts the coordinator and the shards on Ray.

    launcher -> supervisor -> Ray driver -> coordinator, shard, keeper and runner actors

The launcher is the user's process and never imports Ray. The supervisor outlives everything
below it and cleans up. The driver owns every actor, so the shards survive a restart of the
coordinator, and no actor outlives the driver. The exception is a cluster with replicas on a joined
Ray, which `ps.cluster.detached` describes.
"""

from ps.cluster.launcher import Cluster, launch

__all__ = ["Cluster", "launch"]
