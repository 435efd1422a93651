"""A grader gives each generated answer a mark from 0 to 1. The mean is a metric with the grader's name."""

from typing import Literal

from slurmtune_api.base import Model
from slurmtune_api.units import MetricName


class Grader(Model):
    name: MetricName
    """The name of its metric, for the gate and for a sweep's objective."""
    type: Literal["exact", "contains", "regex", "number", "json", "calls", "judge", "python"]
    """How an answer is marked."""
