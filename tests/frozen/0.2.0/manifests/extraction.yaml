# Turns a message into JSON. JSON answers get validity and field accuracy with no setting.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: orders}
spec:
  model: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  datasets:
    - source: ./orders.csv  # 200 model-written rows: message, customer, item, quantity, city
      template:
        system: Answer with JSON that has the fields customer, item, quantity and city.
        prompt: "{message}"
        completion: '{"customer": "{customer}", "item": "{item}", "quantity": {quantity}, "city": "{city}"}'
  data: {holdoutRows: 40}
  training: {batchSize: 8, learningRate: 1e-3}
  evaluation:
    gate: [{metric: validJson, min: 0.9}]
