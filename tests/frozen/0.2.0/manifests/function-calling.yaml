# Teaches a small model to call tools, in a few minutes on two CPU cores.
# `slurmtune run` and `slurmtune submit` take the data's path from this folder.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: home-assistant}
spec:
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets: [{source: ./home-assistant.jsonl}]  # 100 model-written rows
  training: {maxSteps: 20, batchSize: 4, learningRate: 1e-3}
  resources: {gpus: 2, nodes: 2}
