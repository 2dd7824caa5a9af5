# One party. It needs the secret party-keys, the config map party-settings and the claim party-data,
# which holds its files: see docs/deploy.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: party-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: party
spec:
  # A rank and an audit log each have one holder.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: unpooled-party}
  template:
    metadata:
      labels: {app.kubernetes.io/name: unpooled-party}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: unpooled
          imagePullPolicy: IfNotPresent
          args: [worker]
          envFrom:
            - configMapRef: {name: party-settings}
          env:
            - {name: FEDERATED_CLIENT_KEY_PATH, value: /keys/key.pem}
            - {name: FEDERATED_CLIENT_CERT_PATH, value: /keys/certificate.pem}
            - {name: FEDERATED_SERVER_CERT_PATH, value: /keys/authority.pem}
            - {name: FEDERATED_CRL_PATH, value: /keys/revoked.pem}
          # While the tracker is away the pod is not ready, and is not restarted.
          readinessProbe:
            exec: {command: [unpooled, pulse, --enlisted]}
            periodSeconds: 30
            timeoutSeconds: 20
          livenessProbe:
            exec: {command: [unpooled, pulse]}
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /var/lib/unpooled}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: party-keys, defaultMode: 0440}
        - name: data
          persistentVolumeClaim: {claimName: party-data, readOnly: true}
        - name: state
          persistentVolumeClaim: {claimName: party-state}
        - name: tmp
          emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: party-accepts-nothing
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: unpooled-party}
  policyTypes: [Ingress]
