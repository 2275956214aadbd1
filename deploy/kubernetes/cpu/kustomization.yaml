apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: lockstep-worker, newName: lockstep-worker-cpu}
patches:
  - target: {kind: Deployment, name: lockstep-worker}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=cpu
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "4", memory: 8Gi}
          # The worker takes its number of threads from this limit.
          limits: {cpu: "4", memory: 8Gi}
