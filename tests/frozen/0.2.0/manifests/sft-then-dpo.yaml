# Apply both at once. The second waits for the first, and goes on training its adapter.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: sft}
spec:
  model: {source: Qwen/Qwen3-0.6B}
  datasets: [{source: HuggingFaceH4/no_robots}]
---
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: dpo}
spec:
  task: dpo
  model: {fromRun: sft}
  datasets: [{source: trl-lib/ultrafeedback_binarized, split: "train[:5000]"}]
