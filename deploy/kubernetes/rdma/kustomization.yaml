# Moves the cache over InfiniBand or RoCE, through UCX.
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
      # Naming ucx here would also let it use its own tcp lane, which has no authentication.
      - DISAGG_TRANSPORTS=auto
      - DISAGG_UCX_LIBRARY=/opt/ucx/lib/libucp.so.0
      # NCCL would load the image's older libibverbs first, and UCX's drivers do not load beside that one.
      - LD_PRELOAD=/opt/ucx/lib/libibverbs.so.1
