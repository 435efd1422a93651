# Six runs, three at a time, within 40 GPU hours. Those that fall clearly behind are stopped early.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneSweep
metadata: {name: rates}
spec:
  parameters:
    - {path: training.learningRate, values: [5.0e-5, 2.0e-4, 8.0e-4]}
    - {path: lora.rank, values: [16, 64]}
  maxParallel: 3
  earlyStopping: true
  budget: {gpuHours: 40}
  template:
    model: {source: Qwen/Qwen3-0.6B}
    datasets: [{source: yahma/alpaca-cleaned}]
