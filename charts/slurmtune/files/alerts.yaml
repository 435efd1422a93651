groups:
  - name: slurmtune
    rules:
      - alert: SlurmtuneHasNoLeader
        expr: absent(slurmtune_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No slurmtune operator leads. Jobs go on, but none is started or resumed. See the operator's log.
      - alert: SlurmtuneProfileNotReady
        expr: max by (profile) (slurmtune_profile_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Slurm does not answer to the profile {{ $labels.profile }}. See kubectl get slurmprofiles -o wide.
      - alert: SlurmtuneReconcilerFails
        expr: sum(rate(slurmtune_reconcile_seconds_count{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Passes over runs keep failing. See the operator's log.
      - alert: SlurmtuneGpusIdle
        expr: max by (namespace, run) (slurmtune_run_gpu_utilization) < 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The GPUs of {{ $labels.namespace }}/{{ $labels.run }} are mostly idle. Its message says why.
      - alert: SlurmtuneLosesGpuHours
        expr: >-
          sum by (namespace) (increase(slurmtune_lost_gpu_hours_total[6h]))
          > 1 + 0.1 * sum by (namespace) (increase(slurmtune_gpu_hours_total[6h]))
        labels: {severity: warning}
        annotations:
          summary: Interruptions cost {{ $labels.namespace }} over a tenth of its GPU hours. Lower checkpoint.every.
