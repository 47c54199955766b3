# For `shardwell up --config`, as compose.yaml uses it. The keys are the options of `ps.launch`.
shards: 3
replicas: 2  # Each node has a /state of its own.
nodes: 3
state_dir: /state
durability: log
port: 7400
metrics_port: 7401
token_file: /run/secrets/shardwell_token
read_token_file: /run/secrets/shardwell_read_token
checkpoint_every: 600
checkpoint_keep: 3
