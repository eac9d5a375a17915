# Puts one prefill and one decode pod on the same node, and moves the cache over the `local` transport.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: server.yaml
    target:
      kind: Deployment
      name: prefill|decode

configMapGenerator:
  - name: server-settings
    behavior: merge
    literals:
      - DISAGG_TRANSPORTS=auto
      - DISAGG_SHARED_DIRECTORY=/run/disagg/shared
