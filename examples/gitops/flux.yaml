# Runs from Git, by Flux. The repository holds a copy of charts/finetune-run, and the first document in runs/.
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: runs, namespace: default}
spec:
  interval: 10m
  chart:
    spec:
      chart: charts/finetune-run
      sourceRef: {kind: GitRepository, name: flux-system, namespace: flux-system}
  # Training outlasts any timeout of Helm's, and a release that is rolled back would delete the run.
  install: {disableWait: true}
  upgrade: {disableWait: true}
  driftDetection: {mode: enabled}
  values:
    runs:
      first:
        model: {source: Qwen/Qwen3-0.6B}
        datasets: [{source: yahma/alpaca-cleaned}]
---
# Ready once the run has succeeded, and failed as soon as the run has. A timeout here deletes nothing.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: runs, namespace: flux-system}
spec:
  interval: 10m
  timeout: 5m
  path: runs
  prune: true
  sourceRef: {kind: GitRepository, name: flux-system}
  healthChecks:
    - {apiVersion: slurmtune.dev/v1alpha1, kind: FineTuneRun, name: first, namespace: default}
