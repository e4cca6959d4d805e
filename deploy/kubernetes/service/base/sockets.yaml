# For each pod, the folder on its own node where the worker's socket is. A pod that named the
# hostPath itself would need a namespace with no Pod Security at all. It is on the node's disk,
# so that the record of version numbers beside the socket outlasts a reboot.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: weightlift-sockets
spec:
  hostPath: {path: /var/lib/weightlift, type: DirectoryOrCreate}
  storageClassName: weightlift-sockets
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Mi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weightlift-sockets
spec:
  volumeName: weightlift-sockets
  storageClassName: weightlift-sockets
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Mi}
