"""Where the decisions for an endpoint differ from those for a run."""

from collections.abc import Mapping
from itertools import combinations

from slurmtune_api.base import digest
from slurmtune_api.endpoint import SERVICE_PORT, EndpointStatus, FineTuneEndpoint
from slurmtune_api.meta import RERUN_ANNOTATION
from slurmtune_api.order import Serving
from slurmtune_api.recipe import BaseModelSpec, Dataset, Recipe, is_hub_id
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Inputs, Note, Setbacks, Work
from slurmtune_api.units import seconds
from slurmtune_operator.run.lineage import result_of, waiting_for

DIFFERENT_BASES = "DifferentBaseModels"
_NEED_NO_NEW_JOB = ("budget", "retries", "suspend")


def pin_results(endpoint: FineTuneEndpoint, runs: Mapping[str, FineTuneRun], work: Work) -> Note | None:
    """Returns why no job can start, if so. A run that trains anew, or is deleted, keeps its last result meanwhile."""
    names = endpoint.spec.runs
    newest = {name: result_of(runs.get(name)) or work.served.get(name) for name in names}
    work.served = {name: result for name, result in newest.items() if result}
    # Only prepare can compare weights. Two names on the Hub need not wait for that, or for the runs to end.
    bases = [(name, run.spec.model.source) for name, run in runs.items() if is_hub_id(run.spec.model.source)]
    for (one, its_base), (other, base) in combinations(bases, 2):
        if str(base).casefold() != str(its_base).casefold():
            message = f"{one} starts from {its_base} and {other} from {base}. Give each base model an endpoint."
            return Note(reason=DIFFERENT_BASES, message=message)
    return next((waiting_for(name, runs.get(name)) for name in names if name not in work.served), None)


def inputs_of(endpoint: FineTuneEndpoint, work: Work) -> Inputs:
    chosen = endpoint.spec.choices()
    wanted = Inputs(
        recipe=digest({field: value for field, value in chosen.items() if field not in _NEED_NO_NEW_JOB}),
        evaluation=digest({name: result.wire() for name, result in work.served.items()}),
        placement=digest([chosen.get(field) for field in _NEED_NO_NEW_JOB]),
        rerun=endpoint.rerun_or(work.inputs.rerun),
    )
    if work.served.keys() != set(endpoint.spec.runs):  # the job that is there serves on until all can be served
        wanted.recipe, wanted.evaluation = work.inputs.recipe, work.inputs.evaluation
    return wanted


def apply_edits(status: EndpointStatus, wanted: Inputs) -> None:
    """Only a person wakes an idle endpoint. A new result does not, since nobody may be there to use it."""
    work = status.work
    if wanted == work.inputs:
        return
    if work.next != "done" or wanted.model_copy(update={"evaluation": work.inputs.evaluation}) != work.inputs:
        work.next = "prepare"
    work.inputs, work.setbacks, status.failure = wanted, Setbacks(), None


def order_of(endpoint: FineTuneEndpoint, work: Work) -> tuple[Recipe, Serving]:
    spec = endpoint.spec
    model = spec.model or BaseModelSpec(from_run=spec.runs[0])
    return Recipe(task="evaluate", model=model, datasets=[Dataset(source="/dev/null")]), Serving(
        name=endpoint.metadata.name,
        runs={name: result.folder for name, result in work.served.items()},
        engine=spec.engine,
        engine_args=spec.engine_args,
        idle_seconds=seconds(spec.idle_timeout),
    )


def describe(endpoint: FineTuneEndpoint, status: EndpointStatus, address: str | None) -> None:
    name, model = endpoint.metadata.name, endpoint.spec.model
    status.url = f"http://{name}.{endpoint.metadata.namespace}.svc:{SERVICE_PORT}/v1"
    status.address = address if status.state == "Serving" else None
    tuned = [name] if model and model.adapter else list(status.work.served)
    if status.state == "Serving" and status.work.served.keys() == set(endpoint.spec.runs):
        status.models = tuned + ([status.work.base] if status.work.base else [])
    elif status.state != "Serving":
        status.models = []


def how_to_wake(endpoint: FineTuneEndpoint) -> str:
    name = endpoint.metadata.name
    return (
        f"No request came for {endpoint.spec.idle_timeout}, so the job has ended. To wake it: slurmtune rerun "
        f"fte/{name}, or set the annotation {RERUN_ANNOTATION} to a new value."
    )
