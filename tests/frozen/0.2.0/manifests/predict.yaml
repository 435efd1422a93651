# Has the result of function-calling.yaml answer each row of a file. The rows' own answers are not shown to it.
# `slurmtune run` and `slurmtune submit` take the data's path from this folder.
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: predict}
spec:
  task: predict
  model: {fromRun: home-assistant}
  datasets: [{source: ./home-assistant.jsonl}]
  evaluation: {maxNewTokens: 128}
  resources: {gpus: 2}
