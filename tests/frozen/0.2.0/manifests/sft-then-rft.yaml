# A few steps of SFT teach the shape of a call. Rewards then teach the model to get calls right.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: calls-sft}
spec:
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets: [{source: ./home-assistant.jsonl}]
  data: {holdoutRows: 40}
  training: {maxSteps: 6, batchSize: 4, learningRate: 1e-3}
---
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: calls-rft}
spec:
  task: rft
  model: {fromRun: calls-sft}
  datasets: [{source: ./home-assistant.jsonl}]
  data: {holdoutRows: 40}  # the same rows as its parent's
  rft:
    rewards: [{name: calls, type: calls}]
    maxNewTokens: 48
  training: {maxSteps: 20, batchSize: 4, learningRate: 2e-4}
  evaluation:
    gate: [{metric: exactCalls, better: true}]
