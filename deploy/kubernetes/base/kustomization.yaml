apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lockstep
resources:
  - namespace.yaml
  - coordinator.yaml
  - workers.yaml
  - network-policies.yaml
labels:
  - pairs:
      app.kubernetes.io/name: lockstep
    includeSelectors: true
