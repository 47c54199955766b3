# raycluster.yaml with two copies of each shard on the hosts' own disks, so it needs no state.yaml:
#   kubectl apply -k deploy/kuberay
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [raycluster.yaml]
patches:
  - target: {kind: RayCluster, name: shardwell}
    patch: |
      - op: replace
        path: /spec/headGroupSpec/template/spec/containers/1/args/0
        value: >-
          until [ -S /tmp/ray/session_latest/sockets/raylet ]; do sleep 1; done;
          exec shardwell up --foreground --ray-address 127.0.0.1:6379
          --config /etc/shardwell/cluster.yaml --replicas 2 --durability log
      - op: replace
        path: /spec/headGroupSpec/template/spec/volumes/0
        value:
          name: state
          hostPath: {path: /var/lib/shardwell, type: Directory}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/volumes/0
        value:
          name: state
          hostPath: {path: /var/lib/shardwell, type: Directory}
      # Only the hosts with this label have the folder.
      - op: add
        path: /spec/headGroupSpec/template/spec/nodeSelector
        value: {shardwell/disk: "true"}
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/nodeSelector
        value: {shardwell/disk: "true"}
      # Two of these pods on one host would pass for two hosts.
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/affinity
        value:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {ray.io/cluster: shardwell, ray.io/group: shards}
