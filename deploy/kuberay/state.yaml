# Every pod mounts this, so that a shard whose pod is lost restarts in another with its state.
# The storage class must support ReadWriteMany and file locks, as NFS 4 and CephFS do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardwell-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
