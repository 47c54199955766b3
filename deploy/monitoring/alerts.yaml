groups:
  - name: shardwell
    rules:
      - alert: ShardwellUnreachable
        expr: up{job="shardwell"} == 0
        for: 1m
        annotations:
          summary: The cluster has ended, is cut off, or refuses this token.
      - alert: ShardwellCoordinatorDown
        expr: shardwell_coordinator_up == 0
        for: 1m
        annotations:
          summary: No worker can connect, and no shard can restart.
      - alert: ShardwellShardDown
        expr: shardwell_shard_up == 0
        for: 1m
        annotations:
          summary: Training waits for shard {{ $labels.shard }}.
      - alert: ShardwellShortOfCopies
        expr: shardwell_shard_short == 1 and shardwell_shard_up == 1
        for: 5m
        annotations:
          summary: Shard {{ $labels.shard }} has fewer copies than it should; add or mend a host.
      - alert: ShardwellTooFewCopiesToWrite
        expr: >-
          shardwell_shard_copies < on (job, instance) group_left shardwell_min_replicas
          and shardwell_shard_up == 1
        for: 1m
        annotations:
          summary: Shard {{ $labels.shard }} has fewer copies than min_replicas, and refuses writes.
      - alert: ShardwellCopiesShareHost
        expr: >-
          shardwell_shard_shares_host == 1
          and on (job, instance) count by (job, instance) (shardwell_host_up) > 1
        for: 15m
        annotations:
          summary: Copies of shard {{ $labels.shard }} are on one host, although there are several.
      - alert: ShardwellFailoversRepeat
        expr: increase(shardwell_shard_failovers_total[30m]) > 3
        annotations:
          summary: Shard {{ $labels.shard }} keeps losing its primary; look at its hosts and logs.
      - alert: ShardwellCatalogNotMirrored
        expr: shardwell_mirrors_current < shardwell_mirrors_wanted
        for: 5m
        annotations:
          summary: Some hosts' disks lack the latest catalog; `shardwell status` lists the hosts.
      - alert: ShardwellPushesLost
        expr: >-
          increase(shardwell_shard_lost_pushes_total[10m]) > 0
          or increase(shardwell_shard_rollbacks_total[10m]) > 0
        annotations:
          summary: Shard {{ $labels.shard }} restarted without some acknowledged pushes.
      - alert: ShardwellWeightsNotFinite
        expr: shardwell_parameter_nonfinite_rows > 0
        annotations:
          summary: >-
            The weights of {{ $labels.parameter }}{{ with $labels.ps_namespace }} in the namespace
            {{ . }}{{ end }} have NaN or infinity; training has diverged.
      - alert: ShardwellPushesRefused
        expr: rate(shardwell_shard_refused_pushes_total[5m]) > 0
        for: 5m
        annotations:
          summary: Shard {{ $labels.shard }} refuses pushes; look at its memory and its disk.
      - alert: ShardwellMemoryNearlyFull
        expr: shardwell_shard_stored_bytes / shardwell_shard_memory_limit_bytes > 0.9
        for: 5m
        annotations:
          summary: Shard {{ $labels.shard }} will soon refuse new rows; add shards, or cap a table.
      - alert: ShardwellCheckpointFailed
        expr: shardwell_checkpoint_failed == 1
        annotations:
          summary: The last periodic checkpoint failed; `shardwell status` says why.
      - alert: ShardwellServerBehind
        expr: shardwell_server_lag_seconds > 60
        for: 5m
        annotations:
          summary: The model server {{ $labels.instance }} serves rows that are over a minute old.
      - alert: ShardwellServerFailing
        expr: shardwell_server_failing == 1
        for: 5m
        annotations:
          summary: >-
            The model server {{ $labels.instance }} cannot follow, or refuses a checkpoint;
            `shardwell status` says why.
