apiVersion: v1
kind: Service
metadata:
  name: lockstep
  labels:
    app.kubernetes.io/component: coordinator
spec:
  selector:
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: web, port: 7412, targetPort: web}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep-coordinator
spec:
  # There must be exactly one coordinator. Training goes on while it is being replaced.
  replicas: 1
  serviceName: lockstep
  selector:
    matchLabels:
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: coordinator
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: lockstep-coordinator
          command: [lockstep-coordinator]
          args:
            - --listen=0.0.0.0:7411
            - --http=0.0.0.0:7412
            - --state-dir=/var/lib/lockstep
            - --credentials=/etc/lockstep
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: web, containerPort: 7412}
          # The kubelet's gRPC probe cannot speak TLS.
          startupProbe:
            httpGet: {path: /healthz, port: web, scheme: HTTPS}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: web, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: web, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: credentials, mountPath: /etc/lockstep, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: lockstep-coordinator, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
