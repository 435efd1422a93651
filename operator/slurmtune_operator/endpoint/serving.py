"""The models that an endpoint's job serves."""

from collections.abc import Mapping
from itertools import combinations

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.job_spec import Serving
from slurmtune_api.recipe import BaseModelSpec, Dataset, Recipe, is_hub_id
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note, Work
from slurmtune_api.units import seconds

DIFFERENT_BASES = "DifferentBaseModels"


def base_model_conflict(runs: Mapping[str, FineTuneRun]) -> Note | None:
    """Only prepare can compare weights. Two different Hub ids need not wait for that, or for the runs to end."""
    bases = [(name, run.spec.model.source) for name, run in runs.items() if is_hub_id(run.spec.model.source)]
    for (one, its_base), (other, base) in combinations(bases, 2):
        if str(base).casefold() != str(its_base).casefold():
            message = f"{one} starts from {its_base} and {other} from {base}. Give each base model an endpoint."
            return Note(reason=DIFFERENT_BASES, message=message)
    return None


def recipe_and_serving(endpoint: FineTuneEndpoint, work: Work) -> tuple[Recipe, Serving]:
    spec = endpoint.spec
    model = spec.model or BaseModelSpec(from_run=spec.runs[0])
    return Recipe(task="evaluate", model=model, datasets=[Dataset(source="/dev/null")]), Serving(
        name=endpoint.metadata.name,
        runs={name: result.folder for name, result in work.served.items()},
        engine=spec.engine,
        engine_args=spec.engine_args,
        idle_seconds=seconds(spec.idle_timeout),
    )
