apiVersion: 1
providers:
  - name: shardwell
    type: file
    options:
      path: /etc/grafana/dashboards
