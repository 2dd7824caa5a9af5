# The tracker. It needs the secret tracker-keys and the config map tracker-settings: see docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tracker
spec:
  # All parties must meet at one process, so two never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: unpooled-tracker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: unpooled-tracker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tracker
          image: unpooled
          imagePullPolicy: IfNotPresent
          args: [tracker]
          envFrom:
            - configMapRef: {name: tracker-settings}
          env:
            - {name: FEDERATED_SERVER_ADDRESS, value: "0.0.0.0:9091"}
            - {name: FEDERATED_SERVER_KEY_PATH, value: /keys/key.pem}
            - {name: FEDERATED_SERVER_CERT_PATH, value: /keys/certificate.pem}
            - {name: FEDERATED_CLIENT_CERT_PATH, value: /keys/authority.pem}
            - {name: FEDERATED_CRL_PATH, value: /keys/revoked.pem}
          ports:
            # Named grpc, it would make a service mesh expect plain HTTP/2.
            - {name: tls, containerPort: 9091}
          readinessProbe:
            tcpSocket: {port: tls}
            periodSeconds: 2
          # Kubernetes' own gRPC probe has no client certificate.
          livenessProbe:
            exec: {command: [unpooled, health]}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: tracker-keys, defaultMode: 0440}
---
# It must pass TCP through: whatever ends TLS on the way hides the members' certificates.
apiVersion: v1
kind: Service
metadata:
  name: tracker
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: unpooled-tracker}
  ports:
    - {name: tls, port: 9091, targetPort: tls}
