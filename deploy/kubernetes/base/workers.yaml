# Each pod has one slot, so that `kubectl scale` grows and shrinks the running jobs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep-worker
spec:
  replicas: 2
  # Pods are replaced one at a time, so that the others still hold the training state.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 60
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # The pod's own first process then reaps what a killed trainer leaves behind.
      shareProcessNamespace: true
      # This must be longer than the worker's --grace.
      terminationGracePeriodSeconds: 120
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
        - {key: kubernetes.azure.com/scalesetpriority, value: spot, effect: NoSchedule}
        - {key: karpenter.sh/capacity-type, value: spot, effect: NoSchedule}
      containers:
        - name: worker
          image: lockstep-worker
          command: [lockstep-worker]
          args:
            - --coordinator=lockstep:7411
            - --credentials=/etc/lockstep
            - --name=$(POD_NAME)
            - --advertise=$(POD_IP)
            - --slots=1
            - --grace=110
            - --connect-timeout=600
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          envFrom:
            # This secret holds AWS_ACCESS_KEY_ID and the like, for checkpoints in S3.
            - secretRef: {name: lockstep-storage, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/lockstep, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: lockstep-worker, defaultMode: 0440}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}
