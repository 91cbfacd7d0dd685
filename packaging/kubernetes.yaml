# pgherald in front of one Postgres, for Kubernetes 1.30 or later. First:
#
#   kubectl create secret generic pgherald \
#     --from-literal=upstream=postgres://pgherald:PASSWORD@postgres:5432/postgres \
#     --from-literal=http-password=PASSWORD
#
# Clients then connect to pgherald:6432.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgherald
spec:
  replicas: 2
  selector:
    matchLabels: {app: pgherald}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: pgherald}
    spec:
      # More than the sleep below and PGHERALD_DRAIN_TIMEOUT together.
      terminationGracePeriodSeconds: 75
      automountServiceAccountToken: false
      # A Service named pgherald would otherwise add variables that begin with PGHERALD_.
      enableServiceLinks: false
      containers:
        - name: pgherald
          image: registry.example.com/pgherald:VERSION
          env:
            - name: PGHERALD_UPSTREAM
              valueFrom:
                secretKeyRef: {name: pgherald, key: upstream}
            - name: PGHERALD_HTTP_PASSWORD
              valueFrom:
                secretKeyRef: {name: pgherald, key: http-password}
            - name: PGHERALD_HTTP_LISTEN
              value: "*:9432"
            - name: PGHERALD_DRAIN_TIMEOUT
              value: "60s"
            # For each pod, and during a rollout there are three.
            - name: PGHERALD_MAX_SERVER_CONNECTIONS
              value: "30"
          ports:
            - {name: postgres, containerPort: 6432}
            - {name: http, containerPort: 9432}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            # Clients can wait out a short failover, so do not leave the Service at once.
            failureThreshold: 10
          lifecycle:
            # New clients still arrive until every node has seen the pod go. SIGTERM then starts the drain.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            # See Sizing in docs/operations.md.
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: pgherald
spec:
  selector: {app: pgherald}
  # A cancel request is a new connection, and must reach the pod that has its client. A day is the most that Kubernetes allows.
  # It still misses during a drain, after a day without a new connection from that address, and behind a proxy that hides
  # addresses. If that matters, run a hub and gateways: see "Cancel requests" in docs/gateways.md.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 86400}
  ports:
    - {name: postgres, port: 6432, targetPort: postgres}
    - {name: http, port: 9432, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgherald
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pgherald}
