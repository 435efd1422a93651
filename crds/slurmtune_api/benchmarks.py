"""Tasks of lm-evaluation-harness, which show what tuning has cost elsewhere."""

from pydantic import Field

from slurmtune_api.base import Model
from slurmtune_api.units import MetricName


class Benchmark(Model):
    task: MetricName
    """A task or a group of lm-evaluation-harness, such as mmlu. It is also the name of its metric."""
    limit: int | None = Field(None, ge=1, le=10**6)
    """How many questions to ask. Default: all."""
