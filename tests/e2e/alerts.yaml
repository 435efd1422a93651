# For promtool test rules. Each alert is seen to fire, and to stay quiet beside that.
rule_files: [../../charts/slurmtune/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'slurmtune_leader{pod="a"}', values: 1x40 0x20}
      - {series: 'slurmtune_leader{pod="b"}', values: 0x60}
      - {series: 'slurmtune_profile_ready{profile="up"}', values: 1x60}
      - {series: 'slurmtune_profile_ready{profile="down"}', values: 1x40 0x20}
      - {series: 'slurmtune_reconcile_seconds_count{outcome="ok"}', values: 0+9x60}
      - {series: 'slurmtune_reconcile_seconds_count{outcome="error"}', values: 0x35 1+1x25}
      - {series: 'slurmtune_run_gpu_utilization{namespace="a", run="busy"}', values: 0.97x60}
      - {series: 'slurmtune_run_gpu_utilization{namespace="a", run="idle"}', values: 0.2x60}
      - {series: 'slurmtune_gpu_hours_total{namespace="a"}', values: 0+1x60}
      - {series: 'slurmtune_lost_gpu_hours_total{namespace="a"}', values: 0x45 20x15}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
      - expr: count by (alertname, profile, run) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="SlurmtuneHasNoLeader"}', value: 1}
          - {labels: '{alertname="SlurmtuneProfileNotReady", profile="down"}', value: 1}
          - {labels: '{alertname="SlurmtuneReconcilerFails"}', value: 1}
          - {labels: '{alertname="SlurmtuneGpusIdle", run="idle"}', value: 1}
          - {labels: '{alertname="SlurmtuneLosesGpuHours"}', value: 1}
