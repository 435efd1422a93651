# All weights. The plan shards them if one GPU cannot hold a copy, and the gate fails a model that got worse.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: full}
spec:
  method: full
  model: {source: Qwen/Qwen3-8B}
  datasets: [{source: HuggingFaceH4/no_robots}]
  evaluation:
    gate: [{metric: loss, worseByAtMost: 0}]
  resources: {gpus: 4}
