# Sorts support tickets. Labels get exact match, macro F1 and a confusion matrix with no setting.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: tickets}
spec:
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets:
    - source: ./tickets.csv  # 200 model-written rows: text, label
      template:
        system: Answer with one word, the ticket's queue. The queues are billing, shipping, account and bug.
        prompt: "{text}"
        completion: "{label}"
  data: {holdoutRows: 40}
  training: {batchSize: 8, learningRate: 1e-3}
  evaluation:
    gate: [{metric: exactMatch, better: true}]
