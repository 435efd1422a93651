# Each run's spec by its name: kubectl explain finetunerun.spec
#   first:
#     model: {source: Qwen/Qwen3-0.6B}
#     datasets: [{source: yahma/alpaca-cleaned}]
runs: {}

# The same for sweeps and endpoints: kubectl explain finetunesweep.spec, and finetuneendpoint.spec
sweeps: {}
endpoints: {}

# Under every run's spec and every sweep's template. Maps are merged, and a run's own list replaces the one here.
# Endpoints take only profile, scheduling and env.
defaults: {}

# By name. With a new value, a run or sweep reads its inputs again and does what is left, and an endpoint wakes.
rerun: {}

labels: {}
annotations: {}
