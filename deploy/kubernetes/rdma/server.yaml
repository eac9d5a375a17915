apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  template:
    # RoCE also needs the card's network in the pod. Name your NetworkAttachmentDefinition:
    # metadata:
    #   annotations: {k8s.v1.cni.cncf.io/networks: roce}
    spec:
      # Kubernetes gives an added capability only to root.
      securityContext: {runAsUser: 0, runAsNonRoot: false}
      containers:
        - name: vllm
          securityContext:
            # A card needs its memory locked, and a pod has no field for `ulimit -l`. This lifts that limit.
            capabilities: {add: [IPC_LOCK]}
          resources:
            # The name is your RDMA device plug-in's: `kubectl describe node` lists it.
            limits: {rdma/rdma_shared_device_a: 1}
