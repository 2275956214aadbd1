apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: lockstep-worker
  namespace: lockstep
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: lockstep-worker}
  minReplicas: 1
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric: {name: lockstep_slots_needed}
        target: {type: AverageValue, averageValue: "1"}
