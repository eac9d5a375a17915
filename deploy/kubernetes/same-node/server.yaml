apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 1
  # The node may have no GPU to spare for a third pod.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: disagg-server}
      # The kubelet makes the directory, and only root may write to it.
      securityContext: {runAsUser: 0, runAsNonRoot: false}
      containers:
        - name: vllm
          volumeMounts:
            - {name: shared-directory, mountPath: /run/disagg/shared}
      volumes:
        # It holds only the sockets by which two ranks find each other.
        - name: shared-directory
          hostPath: {path: /run/disagg, type: DirectoryOrCreate}
