# An adapter on 4-bit weights, on one small GPU, exported as one 16-bit model.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: qlora}
spec:
  method: qlora
  model: {source: Qwen/Qwen2.5-0.5B-Instruct}
  datasets: [{source: yahma/alpaca-cleaned, split: "train[:2000]"}]
  lora: {rank: 8, alpha: 16}
  output: {merge: true}
