# Values of charts/finetune-run: a run, a sweep and an endpoint on one model and one data set.
defaults:
  model: {source: Qwen/Qwen3-0.6B}
  datasets: [{source: yahma/alpaca-cleaned}]
runs:
  first: {budget: {gpuHours: 10}}
sweeps:
  ranks:
    parameters: [{path: lora.rank, values: [8, 64]}]
endpoints:
  first:
    runs: [first]
    apiKeySecretRef: {name: endpoint, key: key}
rerun: {first: "1"}
labels: {team: research}
