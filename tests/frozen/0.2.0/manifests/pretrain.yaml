# Random weights, sharded over two nodes. Only the 2.6 billion tokens that the steps need are read.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: pretrain}
spec:
  task: pretrain
  model: {source: Qwen/Qwen2-1.5B, fromScratch: true}
  datasets: [{source: HuggingFaceFW/fineweb-edu, config: CC-MAIN-2024-10}]
  data: {maxLength: 1024}
  training: {maxSteps: 10000, batchSize: 256}
  resources: {gpus: 16, nodes: 2, strategy: fsdp}
  checkpoint: {every: 500}
  tracking: [tensorboard]
