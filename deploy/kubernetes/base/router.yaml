# vLLM's own router. It finds the servers by watching the pods of its namespace.
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: disagg-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: {app: disagg-router}
  template:
    metadata:
      labels: {app: disagg-router}
    spec:
      serviceAccountName: router
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsUser: 2000
        runAsGroup: 0
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: disagg-vllm
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector
            - app=disagg-server
            - role=prefill
            - --decode-selector
            - app=disagg-server
            - role=decode
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # vLLM's image asks for every GPU of the node, and the router needs none.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The Service must stop sending requests here before the router stops taking them.
            preStop: {sleep: {seconds: 10}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects:
  - {kind: ServiceAccount, name: router}
