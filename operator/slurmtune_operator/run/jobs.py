"""From a run and a stage to the job that Slurm is asked for, and its record."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from slurmtune_api.base import Model
from slurmtune_api.order import Hardware, Order
from slurmtune_api.placement import EnvVar, JobResources, Scheduling
from slurmtune_api.profile import ProfileSpec, StagePlacement
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import Stage
from slurmtune_api.run import CHECKUP_ANNOTATION, FineTuneRun, RunSpec
from slurmtune_api.status import JobRecord, OpenJob, RunStatus, Work
from slurmtune_api.units import seconds, size_bytes
from slurmtune_operator.run import budget
from slurmtune_operator.run.edits import inputs_of
from slurmtune_operator.run.names import job_name
from slurmtune_operator.run.script import code_digest, script
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.tenant import check_limits, within
from slurmtune_operator.slurm.protocol import JobRequest, RejectedError

_KEPT_JOBS = 20
_DEFAULT_CPUS, _DEFAULT_MEMORY, _DEFAULT_MINUTES = 4, "16Gi", 24 * 60
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"
_STRIKES_TO_AVOID_A_NODE = 2
_LARGEST_VARIABLE_BYTES = 120 * 1024  # Slurm accepts more, and then Linux refuses to start the job
# The launcher times its own warning. Slurm's covers a limit that is lowered later; it may come a minute early.
_WARNING_SECONDS, _SHORTEST_WARNED_MINUTES = 60, 10

Layer = TypeVar("Layer", bound=Model)


@dataclass(frozen=True)
class Submission:
    site: Site
    request: JobRequest
    record: JobRecord
    code: str


def gpus_of(spec: RunSpec, work: Work, stage: Stage) -> int:
    gpus = spec.resources.gpus
    return {"prepare": 0, "train": gpus, "evaluate": work.scoring_gpus if gpus else 0}[stage]


def variables_of(run: FineTuneRun, site: Site) -> list[EnvVar]:
    return list({variable.name: variable for variable in site.profile.env + run.spec.env}.values())


def plan_submission(
    run: FineTuneRun,
    status: RunStatus,
    site: Site,
    stage: Stage,
    recovers: JobRecord | None,
    values: dict[str, str],
    now: datetime,
) -> Submission:
    """`values` are those of `variables_of`. The record's id is still to be filled in."""
    spec, profile, work = run.spec, site.profile, status.work
    gpus = gpus_of(spec, work, stage)
    if not recovers:
        check_limits(spec, site.tenant.limits)
    training_nodes = _nodes(spec, profile)  # for every stage, so that an impossible shape is refused at once
    # With only a merge or a push left, evaluate belongs where jobs without GPUs go.
    resources, scheduling = _placement(
        spec, profile, "prepare" if stage == "evaluate" and not work.scoring_gpus else stage
    )
    scheduling.exclude += [
        n for n, strikes in work.setbacks.node_strikes.items() if strikes >= _STRIKES_TO_AVOID_A_NODE
    ]
    asked_minutes = math.ceil(seconds(resources.time_limit) / 60) if resources.time_limit else None
    budget_seconds = budget.seconds_left(spec, status, gpus)
    minutes = budget.whole_minutes(asked_minutes or _DEFAULT_MINUTES, budget_seconds)
    wants_warning = stage == "train" and minutes >= _SHORTEST_WARNED_MINUTES and budget_seconds > minutes * 60

    sequence = status.jobs[-1].sequence + 1 if status.jobs else 1
    attempt = work.attempts.get(stage, 0) + 1
    record = JobRecord(
        id=0,
        name=job_name(run, stage, attempt, sequence),
        sequence=sequence,
        stage=stage,
        attempt=attempt,
        recipe=work.inputs.recipe,
        user=site.tenant.user,
        gpus=gpus,
        submit_time=now.replace(microsecond=0),
        open=OpenJob(
            connection=site.connection,
            profile=spec.profile,
            time_limit_minutes=minutes,
            stop_grace_seconds=seconds(profile.stop_grace),
            price_per_hour=profile.gpus.price_per_hour,
            budget=spec.budget.limit,
            placement=inputs_of(run).placement,
            recovers=recovers is not None,
        ),
    )
    code = code_digest() if stage == "prepare" or not work.code else work.code
    cpus = resources.cpus_per_gpu or _DEFAULT_CPUS
    shares = max(gpus, 1) if stage == "evaluate" else 1  # its one task has all its GPUs
    order = _order(run, status, site, record, cpus * shares, budget_seconds, recovers)
    request = JobRequest(
        name=record.name,
        script=script(with_source=stage == "prepare"),
        environment=_environment(site, order, code, values),
        log_pattern=f"{site.directory.replace('%', '%%')}/logs/{stage}-%j.log",
        account=site.tenant.account,
        gpus=gpus,
        nodes=training_nodes if stage == "train" else 1,
        tasks=order.ranks,
        cpus_per_task=cpus * shares,
        memory_per_cpu_mib=math.ceil(size_bytes(resources.memory_per_gpu or _DEFAULT_MEMORY) / 2**20 / cpus),
        # A limit that the user never asked for must not get the job refused. It is set at release, if needed.
        time_limit_minutes=minutes if asked_minutes else None,
        warning_seconds=_WARNING_SECONDS if wants_warning else None,
        scheduling=within(site.tenant.limits, scheduling),
    )
    return Submission(site, request, record, code)


def record_submission(status: RunStatus, submission: Submission) -> None:
    record, work = submission.record, status.work
    assert record.open
    jobs = [*status.jobs, record]
    status.jobs = [job for job in jobs[:-_KEPT_JOBS] if job.open] + jobs[-_KEPT_JOBS:]
    work.attempts[record.stage] = record.attempt
    if not record.open.recovers:
        work.site, work.directory, work.code = submission.site.key, submission.site.directory, submission.code
        status.log_path = f"{work.directory}/logs/{record.stage}-{record.id}.log"


def _placement(spec: RunSpec, profile: ProfileSpec, stage: Stage) -> tuple[JobResources, Scheduling]:
    own = {"prepare": profile.prepare, "train": StagePlacement(), "evaluate": profile.evaluate}[stage]
    # The run's time limit is chosen for training, which can resume. The other stages start over.
    of_run = spec.resources if stage == "train" else spec.resources.model_copy(update={"time_limit": None})
    resources = _layered(JobResources, profile.resources, of_run, own.resources)
    inherited = _layered(Scheduling, profile.scheduling, spec.scheduling)
    if own.scheduling.partitions:
        inherited.constraint = inherited.reservation = None
    scheduling = _layered(Scheduling, inherited, own.scheduling)
    scheduling.exclude = profile.scheduling.exclude + spec.scheduling.exclude + own.scheduling.exclude
    return resources, scheduling


def _layered(kind: type[Layer], *layers: Model) -> Layer:
    """Each field from the last layer that sets it."""
    return kind.model_validate({key: value for layer in layers for key, value in layer.choices(kind).items()})


def _nodes(spec: RunSpec, profile: ProfileSpec) -> int:
    gpus, per_node = spec.resources.gpus, profile.gpus.per_node
    nodes = spec.resources.nodes or max(1, math.ceil(gpus / per_node))
    if gpus > nodes * per_node:
        message = f"{gpus} GPUs do not fit in {nodes} nodes of {per_node}. Raise resources.nodes, or leave it out."
        raise RejectedError("JobRejected", message)
    return nodes


def _order(
    run: FineTuneRun,
    status: RunStatus,
    site: Site,
    job: JobRecord,
    cpus: int,
    budget_seconds: float,
    recovers: JobRecord | None,
) -> Order:
    parent, quota = status.work.parent, site.profile.storage.quota
    return Order(
        job=job.name,
        stage=job.stage,
        recipe=Recipe.model_validate(run.spec.choices(Recipe)),
        evaluation=run.spec.evaluation,
        output=run.spec.output,
        checkpoint=run.spec.checkpoint,
        tracking=run.spec.tracking,
        fingerprint=status.fingerprint if status.work.pinned else None,
        parent=f"{parent.directory}/{parent.fingerprint}" if parent else None,
        recovers=recovers.name if recovers else None,
        is_checkup=CHECKUP_ANNOTATION in run.metadata.annotations,
        runtime=site.runtime,
        directory=site.directory,
        scratch=site.scratch,
        cache=site.cache,
        node_local=site.node_local,
        quota_bytes=size_bytes(quota) if quota else None,
        hardware=Hardware.of(run.spec, site.profile.gpus),
        gpus=job.gpus,
        ranks=max(job.gpus, 1) if job.stage == "train" else 1,
        cpus_per_rank=cpus,
        stop_grace_seconds=seconds(site.profile.stop_grace),
        hang_timeout_seconds=seconds(site.profile.hang_timeout),
        budget_seconds=budget_seconds if budget_seconds < math.inf else None,
        variables=[variable.name for variable in variables_of(run, site)],
        secret_variables=[variable.name for variable in variables_of(run, site) if variable.value_from],
    )


def _environment(site: Site, order: Order, code: str, values: dict[str, str]) -> dict[str, str]:
    environment = {
        "PATH": _DEFAULT_PATH,
        **values,
        "SLURMTUNE_PYTHON": site.python,
        "SLURMTUNE_CODE": f"{site.directory}/code/{code}.zip",
        "SLURMTUNE_ORDER": order.model_dump_json(exclude_none=True),
    }
    for name, value in environment.items():
        if len(value.encode()) > _LARGEST_VARIABLE_BYTES or "\0" in value:
            what = "The spec" if name == "SLURMTUNE_ORDER" else f"The value of {name}"
            raise RejectedError("JobRejected", f"{what} is over 120 KiB or holds a NUL, so no job can receive it.")
    return environment
