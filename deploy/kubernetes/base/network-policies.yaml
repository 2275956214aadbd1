# NCCL and Gloo neither encrypt nor authenticate, and listen on any port. So only other workers get
# through to a worker, and the coordinator for `lockstep doctor`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: worker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: lockstep
---
# Both of its ports have TLS and need a token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-coordinator
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: coordinator
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
        - port: web
