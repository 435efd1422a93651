# Scores a model on all rows of a source, and trains nothing. With model.adapter it compares the two.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: evaluate}
spec:
  task: evaluate
  model: {source: Qwen/Qwen3-0.6B}
  datasets: [{source: HuggingFaceH4/no_robots, split: test}]
