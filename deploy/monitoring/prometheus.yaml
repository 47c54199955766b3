global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: shardwell
    authorization:
      credentials_file: /run/secrets/shardwell_token
    static_configs:
      - targets: ["head:7401"]
