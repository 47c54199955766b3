# A lasting cluster at shardwell:7400. It needs state.yaml and the secret that docs/deploy.md makes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardwell-config
data:
  cluster.yaml: |
    shards: 3
    nodes: 4  # the head and the three pods below
    cpus_per_shard: 1
    state_dir: /state/cluster
    durability: fsync
    port: 7400
    metrics_port: 7401
    checkpoint_every: 600
---
apiVersion: v1
kind: Service
metadata:
  name: shardwell
spec:
  selector:
    ray.io/cluster: shardwell
    ray.io/node-type: head
  publishNotReadyAddresses: true  # clients retry by themselves, and metrics matter most then
  ports:
    - {name: shardwell, port: 7400}
    - {name: metrics, port: 7401}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardwell
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
    secretName: shardwell
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # keeps shards off the head
      object-store-memory: "100000000"
    template:
      spec:
        # `shardwell up` finds its Ray node by the node's process and its socket in /tmp/ray.
        shareProcessNamespace: true
        terminationGracePeriodSeconds: 150
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 7400
          fsGroup: 7400  # for the drivers that apply it; see state.yaml
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: ray-head
            image: &image shardwell:latest
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            volumeMounts: &head-mounts
              - {name: state, mountPath: /state}
              - {name: ray, mountPath: /tmp/ray}
              - {name: config, mountPath: /etc/shardwell, readOnly: true}
            startupProbe:
              tcpSocket: {port: 6379}
              periodSeconds: 2
              failureThreshold: 60
            readinessProbe:
              tcpSocket: {port: 6379}
            livenessProbe:
              tcpSocket: {port: 6379}
              failureThreshold: 6
          - name: shardwell
            image: *image
            command: [bash, -c]
            args:
              - >-
                until [ -S /tmp/ray/session_latest/sockets/raylet ]; do sleep 1; done;
                exec shardwell up --foreground --ray-address 127.0.0.1:6379
                --config /etc/shardwell/cluster.yaml
            env:
              - name: RAY_AUTH_MODE
                value: token
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardwell, key: auth_token}
              - name: SHARDWELL_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardwell, key: shardwell_token}
              - name: SHARDWELL_READ_TOKEN
                valueFrom:
                  secretKeyRef: {name: shardwell-read, key: token, optional: true}
            ports:
              - {name: shardwell, containerPort: 7400}
              - {name: shardwell-stats, containerPort: 7401}
            resources:
              requests: {cpu: 100m, memory: 1Gi}
              limits: {memory: 1Gi}
            volumeMounts: *head-mounts
            # No liveness probe: Ray restarts the coordinator, and the shards serve meanwhile.
            readinessProbe:
              grpc: {port: 7400}
              periodSeconds: 5
        volumes:
          - &state
            name: state
            persistentVolumeClaim: {claimName: shardwell-state}
          - name: ray
            emptyDir: {}
          - name: config
            configMap: {name: shardwell-config}
  workerGroupSpecs:
    - groupName: shards
      replicas: 3
      minReplicas: 3
      maxReplicas: 16
      rayStartParams:
        num-cpus: "4"
        object-store-memory: "100000000"
      template:
        spec:
          securityContext: *user
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {ray.io/cluster: shardwell}
          containers:
            - name: ray-worker
              image: *image
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: state, mountPath: /state}
              readinessProbe:
                httpGet: &raylet {path: /api/local_raylet_healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe:
                httpGet: *raylet
                initialDelaySeconds: 60
                timeoutSeconds: 5
                failureThreshold: 12
          volumes:
            - *state
