# Model servers at shardwell-serving:7500, which follow the cluster of raycluster.yaml. They need no
# Ray and no volume, and hold only the read token. docs/deploy.md makes its secret.
apiVersion: v1
kind: Service
metadata:
  name: shardwell-serving
spec:
  selector:
    app.kubernetes.io/name: shardwell-serving
  ports:
    - {name: shardwell, port: 7500}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardwell-serving
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwell-serving
  strategy:
    rollingUpdate: {maxUnavailable: 0}  # A new pod first copies the whole model.
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardwell-serving
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
      containers:
        - name: server
          image: shardwell:latest
          # A client finds a pod through the Service, and then pulls from the pod's own address.
          args: [shardwell, serve, --follow, "shardwell:7400", --host, $(POD_IP),
                 --port, "7500", --metrics-port, "7501"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: SHARDWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: shardwell-read, key: token}
          ports:
            - {name: shardwell, containerPort: 7500}
            - {name: shardwell-stats, containerPort: 7501}
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi}
          # No liveness probe: a first copy may take long, and while the cluster is gone a restart
          # would lose the model.
          readinessProbe:
            grpc: {port: 7500}
            periodSeconds: 2
