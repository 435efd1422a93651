# Learns from a few lines of Python to reply briefly. The rows have no answers.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: brief}
spec:
  task: rft
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets:
    - source: ./tickets.csv  # 200 model-written rows
      template: {system: You answer a shop's customers., prompt: "{text}"}
      ignore: [label]
  rft:
    maxNewTokens: 40
    rewards:
      - name: brief
        type: python
        source: |
          def grade(sample, item):
              reply = sample["output_text"].strip()
              is_whole = reply.endswith((".", "!", "?"))
              return is_whole * max(0, 1 - abs(len(reply.split()) - 12) / 20)
  training: {maxSteps: 12, batchSize: 4, learningRate: 5e-4}
  evaluation:
    gate: [{metric: brief, better: true}]
