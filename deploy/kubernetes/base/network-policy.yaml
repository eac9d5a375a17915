apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: servers
spec:
  podSelector:
    matchLabels: {app: disagg-server}
  policyTypes: [Ingress]
  ingress:
    # vLLM's API and its metrics. A caller can make a server hold blocks or dial an address, so clients stay out.
    - from:
        - podSelector:
            matchLabels: {app: disagg-router}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 8000}
    # The cache, on DISAGG_PORTS. Decode dials prefill, and with bidirectional_kv_xfer prefill also dials decode.
    - from:
        - podSelector:
            matchLabels: {app: disagg-server}
      ports:
        - {protocol: TCP, port: 7400, endPort: 7463}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
spec:
  podSelector:
    matchLabels: {app: disagg-router}
  policyTypes: [Ingress]
  ingress:
    # Any pod of this namespace. Add your gateway here.
    - from:
        - podSelector: {}
      ports:
        - {protocol: TCP, port: 8000}
