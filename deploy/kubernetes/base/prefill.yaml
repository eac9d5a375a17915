# The prefill pool. server.yaml adds what both pools share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: disagg-server, role: prefill}
  template:
    metadata:
      labels: {app: disagg-server, role: prefill}
    spec:
      containers:
        - name: vllm
          args:
            - $(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --tensor-parallel-size=1
            - --shutdown-timeout=120
            - --kv-transfer-config
            - >-
              {"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.vllm.connector",
              "kv_role": "kv_producer"}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
