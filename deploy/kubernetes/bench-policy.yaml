# Lets `disagg bench` run between two servers' pods, since its own connections take any port.
# Apply it for the measurement, and delete it afterwards: it also opens vLLM's inner ports to the other servers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bench
spec:
  podSelector:
    matchLabels: {app: disagg-server}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: disagg-server}
