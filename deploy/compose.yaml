# A head, two more Ray nodes and two model servers on one Docker host. Each node has a volume of
# its own, and each shard two copies. docs/deploy.md says how to make secrets/.
name: shardwell

x-node: &node
  image: shardwell
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    RAY_AUTH_TOKEN_PATH: /run/secrets/ray_token
  shm_size: 256mb
  restart: unless-stopped
  stop_grace_period: 150s

services:
  head:
    <<: *node
    command:
      - bash
      - -c
      - >-
        ray=$$(node.sh head) &&
        exec shardwell up --foreground --ray-address "$$ray" --config /etc/shardwell/cluster.yaml
    volumes:
      - state:/state
    configs:
      - source: cluster
        target: /etc/shardwell/cluster.yaml
    secrets: [ray_token, shardwell_token, shardwell_read_token]
    # Compose stops a service before those it depends on, so the shards close while Ray is whole.
    depends_on: [node1, node2]
    healthcheck:
      test: [CMD, shardwell, status, --state-dir, /state]
      interval: 30s
      timeout: 20s
      start_period: 180s

  node1: &joined
    <<: *node
    command: [bash, -c, node.sh join head && exec node.sh wait]
    secrets: [ray_token]
    volumes:
      - state1:/state

  node2:
    <<: *joined
    volumes:
      - state2:/state

  server:
    image: shardwell
    profiles: [serving]
    command: >-
      shardwell serve --follow head:7400 --token-file /run/secrets/shardwell_read_token
      --host 0.0.0.0 --port 7500 --metrics-port 7501
    secrets: [shardwell_read_token]
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD, shardwell, status, --address, "127.0.0.1:7500"]
      interval: 30s
      timeout: 20s
      start_period: 600s
    restart: unless-stopped
    deploy:
      replicas: 2

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    secrets: [shardwell_read_token]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/shardwell.yaml:ro
      - ./monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/shardwell.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/shardwell.json:ro
    ports: ["127.0.0.1:3000:3000"]

configs:
  cluster:
    file: cluster.yaml

secrets:
  ray_token:
    file: secrets/ray_token
  shardwell_token:
    file: secrets/shardwell_token
  shardwell_read_token:
    file: secrets/shardwell_read_token

volumes:
  state:
  state1:
  state2:
