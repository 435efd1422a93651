"""Tasks of lm-evaluation-harness, which show what tuning has cost elsewhere."""

from pydantic import Field

from slurmtune_api.base import Model
from slurmtune_api.units import MetricName, UsersPath


class Benchmark(Model):
    task: MetricName
    """A task, group or tag of lm-evaluation-harness, such as mmlu. It is also the name of its metric."""
    limit: int | None = Field(None, ge=1, le=10**6)
    """How many questions to ask, from the first on. In a group, of each task. Default: all."""
    source: UsersPath | None = None
    """For a task of your own: its YAML file, or a folder of them. Relative paths in a task start from that folder."""
    num_fewshot: int | None = Field(None, ge=0, le=1000)
    """How many solved examples come before each question. Default: as the task says, or none."""
    metric: str | None = Field(None, min_length=1, max_length=128)
    """Which of the task's metrics to take, such as acc_norm, or with a filter exact_match,flexible-extract. Default:
    its first that is a share from 0 to 1."""
    apply_chat_template: bool = False
    """Ask through the chat template, with the examples as earlier turns. By default, questions are plain text."""
