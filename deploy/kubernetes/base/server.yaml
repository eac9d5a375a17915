# What the prefill and the decode pool share. It is a patch, so its name is not used.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  # As long as the startup probe allows.
  progressDeadlineSeconds: 1800
  template:
    spec:
      automountServiceAccountToken: false
      # A Service named `vllm` would otherwise set VLLM_PORT, which vLLM cannot read.
      enableServiceLinks: false
      # More than the preStop sleep and --shutdown-timeout together.
      terminationGracePeriodSeconds: 150
      securityContext:
        # The user `vllm` of vLLM's image.
        runAsUser: 2000
        runAsGroup: 0
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: disagg-vllm
          command: [vllm, serve]
          envFrom:
            - configMapRef: {name: server-settings}
          env:
            - name: DISAGG_BIND
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: VLLM_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The router must hear that the pod is leaving before vLLM refuses new requests.
            preStop: {sleep: {seconds: 10}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With a subPath, the file would not follow the Secret when that changes.
            - {name: cluster-secret, mountPath: /run/disagg/secret, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cluster-secret
          secret: {secretName: disagg}
        # vLLM's workers need more than a container's usual 64 MiB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
