# For Ray's cluster launcher, on hosts of your own. From the repository's root:
#   python -m build --wheel && ray up deploy/ray-launcher.yaml
# `ray up` sends Ray's token to every host. Each needs a folder /data/shardwell that the user owns.
cluster_name: shardwell
auth_mode: token

provider:
  type: local
  head_ip: HEAD_IP
  worker_ips: [NODE_1_IP, NODE_2_IP]

auth:
  ssh_user: SSH_USER
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/.shardwell/dist: dist

setup_commands:
  - python3 -m venv ~/.shardwell/venv
  - ~/.shardwell/venv/bin/pip install --quiet ~/.shardwell/dist/shardwell-*.whl "ray[default]==2.61.0"
  # The launcher calls `ray` itself, through a login shell.
  - grep -qs .shardwell/venv ~/.bashrc || echo 'export PATH=~/.shardwell/venv/bin:$PATH' >>~/.bashrc

# Each command leaves alone what already runs, so `ray up` can be repeated.
head_start_ray_commands:
  - >-
    pgrep -u "$USER" -x raylet >/dev/null ||
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0
    ray start --head --port 6379 --node-ip-address "$(hostname -I | cut -d' ' -f1)"
    --include-dashboard false --object-store-memory 100000000
    --autoscaling-config ~/ray_bootstrap_config.yaml
  - >-
    shardwell status --state-dir /data/shardwell 2>/dev/null ||
    shardwell up --shards 3 --replicas 2 --nodes 3 --port 7400 --metrics-port 7401
    --ray-address auto --state-dir /data/shardwell

worker_start_ray_commands:
  - >-
    pgrep -u "$USER" -x raylet >/dev/null ||
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0
    ray start --address "$RAY_HEAD_IP:6379" --node-ip-address "$(hostname -I | cut -d' ' -f1)"
    --object-store-memory 100000000
