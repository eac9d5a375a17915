# The file to edit. docs/deploying.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: disagg

resources:
  - base

components:
  # - rdma
  # - same-node

images:
  - name: disagg-vllm
    newName: disagg-vllm # Where you have pushed the image.
    newTag: v1

configMapGenerator:
  # The variables of every prefill and decode server. Any DISAGG_ setting may go here.
  - name: server-settings
    behavior: merge
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
