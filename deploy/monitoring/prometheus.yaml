global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: shardwell
    authorization:
      credentials_file: /run/secrets/shardwell_read_token
    static_configs:
      - targets: ["head:7401"]
  - job_name: shardwell-serving
    authorization:
      credentials_file: /run/secrets/shardwell_read_token
    dns_sd_configs:
      - {names: [server], type: A, port: 7501}
