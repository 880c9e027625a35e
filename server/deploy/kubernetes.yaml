# One server over a volume, at wdcps://wdcp.wdcp.svc:7411. Push the image and name it below. Then,
# with a certificate for wdcp.wdcp.svc and a file of tokens as docs/server.md makes them:
#   kubectl apply -f server/deploy/kubernetes.yaml
#   kubectl -n wdcp create secret tls wdcp-tls --cert tls.crt --key tls.key
#   kubectl -n wdcp create secret generic wdcp-tokens --from-file tokens
# A changed Secret counts once the kubelet has copied it, with no restart.
apiVersion: v1
kind: Namespace
metadata:
  name: wdcp
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: wdcp-store
  namespace: wdcp
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 500Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wdcp
  namespace: wdcp
spec:
  # The volume attaches to one node at a time. Trainers wait while the pod is replaced.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: wdcp
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wdcp
    spec:
      # A Service named wdcp-server would put its own WDCP_SERVER_* variables among the flags'.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the drain and the clean-up after it.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: wdcp-server:0.2.0
          env:
            # For S3, give s3://BUCKET/runs and the AWS_* variables, and drop the `store` volume.
            - {name: WDCP_SERVER_STORE, value: /var/lib/wdcp/runs}
            - {name: WDCP_SERVER_LISTEN, value: "0.0.0.0:7411"}
            - {name: WDCP_SERVER_METRICS, value: "0.0.0.0:7420"}
            - {name: WDCP_SERVER_TLS_CERT, value: /etc/wdcp/tls/tls.crt}
            - {name: WDCP_SERVER_TLS_KEY, value: /etc/wdcp/tls/tls.key}
            - {name: WDCP_SERVER_TOKENS, value: /etc/wdcp/access/tokens}
            - {name: WDCP_SERVER_MEMORY, value: 8GiB}
            - {name: WDCP_SERVER_DRAIN_TIMEOUT, value: "30"}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: metrics, containerPort: 7420}
          # The kubelet's gRPC probe cannot speak TLS.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
          # The kernel accepts connections even for a frozen process, so this asks for an answer.
          livenessProbe:
            httpGet: {port: metrics, path: "/metrics?name[]=wdcp_active_calls"}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 4
          # The cache, and each call's buffers. With S3, those of uploads take 7Gi more.
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole folders: a Secret mounted with subPath is never updated.
          volumeMounts:
            - {name: store, mountPath: /var/lib/wdcp}
            - {name: cache, mountPath: /var/cache/wdcp}
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/wdcp/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/wdcp/access, readOnly: true}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: wdcp-store}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: tls
          secret: {secretName: wdcp-tls}
        - name: tokens
          secret: {secretName: wdcp-tokens}
---
apiVersion: v1
kind: Service
metadata:
  name: wdcp
  namespace: wdcp
  labels:
    app.kubernetes.io/name: wdcp
spec:
  selector:
    app.kubernetes.io/name: wdcp
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: metrics, port: 7420, targetPort: metrics}
---
# Metrics need no token and name every run, so only Prometheus's namespace may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: wdcp
  namespace: wdcp
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: wdcp
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
    - ports:
        - port: metrics
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
