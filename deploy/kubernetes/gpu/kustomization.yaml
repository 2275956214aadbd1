apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: lockstep-worker, newName: lockstep-worker-cuda}
patches:
  - target: {kind: Deployment, name: lockstep-worker}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=cuda
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "3", memory: 12Gi}
          limits: {nvidia.com/gpu: 1}
      - op: add
        path: /spec/template/spec/tolerations/-
        value: {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - op: replace
        path: /spec/template/spec/volumes/1/emptyDir/sizeLimit
        value: 16Gi
      # Without a CPU limit, each trainer would start a thread for every core of its node.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: OMP_NUM_THREADS, value: "3"}
