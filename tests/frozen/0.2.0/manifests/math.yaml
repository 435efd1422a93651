# Solves word problems. Graders mark the answers, and an edit to one gives new scores with no GPU.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: word-problems}
spec:
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets:
    - source: ./word-problems.csv  # 200 model-written rows: question, working, result
      template:
        system: Work it out, and end with the result.
        prompt: "{question}"
        completion: "{working}\n#### {result}"
  data: {holdoutRows: 40}
  training: {batchSize: 8, learningRate: 1e-3}
  evaluation:
    maxNewTokens: 96  # the base model explains at length, and should be let finish
    graders:
      - {name: answer, type: number}
      - name: brief
        type: python
        source: |
          def grade(sample, item):
              return float(0 < len(sample["output_text"].split()) <= 20)
