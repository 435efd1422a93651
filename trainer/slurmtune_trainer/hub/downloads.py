"""What a job's spec names that may have to be downloaded."""

from collections.abc import Iterator

from slurmtune_api.base import Model
from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import BaseModelSpec, Dataset

Download = Dataset | Benchmark | BaseModelSpec


def downloads_of(spec: JobSpec) -> list[Download]:
    """Weights come last, so that a mistake in the data shows before a long download."""
    return sorted(_among([spec.recipe, spec.evaluation]), key=lambda one: isinstance(one, BaseModelSpec))


def _among(value: object) -> Iterator[Download]:
    """By type and not by place, so that a new field that names data or weights is found too."""
    if isinstance(value, Dataset | Benchmark):
        yield value
    elif isinstance(value, Model) and "adapter" in type(value).model_fields:
        yield BaseModelSpec.model_validate(value.choices())
    elif isinstance(value, Model):
        yield from _among([field for _, field in value])
    elif isinstance(value, list):
        for item in value:
            yield from _among(item)
