# A prefill pool, a decode pool and a router, on plain Ethernet.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - prefill.yaml
  - decode.yaml
  - router.yaml
  - network-policy.yaml

patches:
  - path: server.yaml
    target:
      kind: Deployment
      name: prefill|decode

configMapGenerator:
  - name: server-settings
    literals:
      - DISAGG_SECRETS_FILE=/run/disagg/secret/cluster
      # One port for each GPU of a pod, and some to spare for the `disagg` command. network-policy.yaml has them too.
      - DISAGG_PORTS=7400-7463
      # Unless tcp is asked for by name, using it between two GPUs counts as a fallback.
      - DISAGG_TRANSPORTS=tcp
