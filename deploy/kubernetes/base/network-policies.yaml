# NCCL and Gloo neither encrypt nor authenticate, and listen on any port. So a worker admits only
# other workers, and the coordinator, which connects to it for `lockstep doctor`.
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
# Both of the coordinator's ports have TLS and need a token.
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
