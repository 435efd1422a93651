# Each run's spec by its name: kubectl explain finetunerun.spec
#   first:
#     model: {source: Qwen/Qwen3-0.6B}
#     datasets: [{source: yahma/alpaca-cleaned}]
runs: {}

# Under every run's spec. Maps are merged, and a run's own list replaces the one here.
defaults: {}

# By a run's name. A new value has it read its inputs again and do what is left, which also retries a failed run.
rerun: {}

labels: {}
annotations: {}
