# The small model answers word problems, and learns from how a larger one would have gone on at each token.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: student}
spec:
  task: distill
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  distill:
    teacher: {source: HuggingFaceTB/SmolLM2-360M-Instruct}
    maxNewTokens: 32
  datasets:
    - source: ./word-problems.csv  # only its questions are used
      template: {prompt: "{question}"}
  data: {holdoutRows: 24}
  training: {maxSteps: 12, batchSize: 8, learningRate: 1e-3}
  evaluation:
    gate: [{metric: teacher.kl, better: true}]
