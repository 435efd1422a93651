"""From a run and a stage to the job that Slurm is asked for, and its record."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from slurmtune_api.base import Model
from slurmtune_api.endpoint import EndpointSpec
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import JobResources, Placement, Scheduling
from slurmtune_api.profile import ProfileSpec, StagePlacement
from slurmtune_api.results import Stage
from slurmtune_api.run import RunSpec
from slurmtune_api.status import JobRecord, OpenJob, Work, WorkloadStatus
from slurmtune_api.units import seconds, size_bytes
from slurmtune_operator.run import budget
from slurmtune_operator.run.job_spec import environment_of, job_spec_of
from slurmtune_operator.run.names import job_name
from slurmtune_operator.run.script import code_digest, script
from slurmtune_operator.run.site import Site, check_limits, with_allowed_qos, with_capped_budget
from slurmtune_operator.run.workloads import behavior_of, inputs_of
from slurmtune_operator.slurm.protocol import JobRequest

_KEPT_JOBS = 20
DEFAULT_CPUS, DEFAULT_MEMORY, _DEFAULT_MINUTES = 4, "16Gi", 24 * 60
PREPARE_CPUS, PREPARE_MEMORY = 2, "10Gi"  # what a worker with 2 CPUs and 16 GB has left for jobs
_STRIKES_TO_EXCLUDE = 2
# The launcher times its own save. Slurm's --signal covers a limit that is lowered later; it may come a minute early.
_WARNING_SECONDS, _SHORTEST_WARNED_MINUTES = 60, 10

Layer = TypeVar("Layer", bound=Model)


@dataclass(frozen=True)
class Submission:
    site: Site
    request: JobRequest
    record: JobRecord
    code: str


def gpus_of(spec: RunSpec | EndpointSpec, work: Work, stage: Stage) -> int:
    gpus = spec.resources.gpus
    return {"prepare": 0, "train": gpus, "serve": gpus, "evaluate": work.scoring_gpus if gpus else 0}[stage]


def plan_submission(
    run: Workload,
    status: WorkloadStatus,
    site: Site,
    stage: Stage,
    recovers: JobRecord | None,
    values: dict[str, str],
    now: datetime,
) -> Submission:
    """`values` are those of `variables_of`. The record's id is still to be filled in."""
    run = with_capped_budget(run, site.tenant)
    spec, profile, work = run.spec, site.profile, status.work
    gpus = gpus_of(spec, work, stage)
    if not recovers:
        check_limits(spec, site.tenant.limits)
    training_nodes = behavior_of(run).nodes(profile.gpus.per_node)  # in every stage, to refuse a wrong shape at once
    # With only a merge or a push left, evaluate belongs where jobs without GPUs go.
    placed_as = "prepare" if stage == "evaluate" and not work.scoring_gpus else stage
    resources, scheduling = placement_of(spec, profile, placed_as)
    scheduling.exclude += [node for node, count in work.setbacks.node_strikes.items() if count >= _STRIKES_TO_EXCLUDE]
    asked_minutes = math.ceil(seconds(resources.time_limit) / 60) if resources.time_limit else None
    budget_seconds = budget.seconds_left(spec, status, gpus)
    minutes = budget.whole_minutes(asked_minutes or _DEFAULT_MINUTES, budget_seconds)
    wants_warning = stage == "train" and minutes >= _SHORTEST_WARNED_MINUTES and budget_seconds > minutes * 60

    record = _record(run, status, site, stage, minutes, now)
    assert record.open
    record.open.recovers = recovers is not None
    code = code_digest() if stage == "prepare" or not work.code else work.code
    is_small = placed_as == "prepare"
    cpus = resources.cpus_per_gpu or (PREPARE_CPUS if is_small else DEFAULT_CPUS)
    memory = resources.memory_per_gpu or (PREPARE_MEMORY if is_small else DEFAULT_MEMORY)
    shares = 1 if stage == "train" else max(gpus, 1)  # its one task has all its GPUs
    job_spec = job_spec_of(run, status, site, record, cpus * shares, recovers)
    request = JobRequest(
        name=record.name,
        script=script(with_source=stage == "prepare"),
        environment=environment_of(site, job_spec, code, values),
        log_pattern=f"{site.directory.replace('%', '%%')}/logs/{stage}-%j.log",
        account=site.tenant.account,
        gpus=gpus,
        nodes=training_nodes if stage == "train" else 1,
        tasks=job_spec.ranks,
        cpus_per_task=cpus * shares,
        memory_per_cpu_mib=math.ceil(size_bytes(memory) / 2**20 / cpus),
        # A limit that the user never asked for must not get the job refused. It is set at release, if needed.
        time_limit_minutes=minutes if asked_minutes else None,
        warning_seconds=_WARNING_SECONDS if wants_warning else None,
        scheduling=with_allowed_qos(site.tenant.limits, scheduling),
    )
    return Submission(site, request, record, code)


def _record(run: Workload, status: WorkloadStatus, site: Site, stage: Stage, minutes: int, now: datetime) -> JobRecord:
    spec, profile, work = run.spec, site.profile, status.work
    sequence = status.jobs[-1].sequence + 1 if status.jobs else 1
    attempt = work.attempts.get(stage, 0) + 1
    return JobRecord(
        id=0,
        name=job_name(run, stage, attempt, sequence),
        sequence=sequence,
        stage=stage,
        attempt=attempt,
        recipe=work.inputs.recipe,
        user=site.tenant.user,
        gpus=gpus_of(spec, work, stage),
        submit_time=now.replace(microsecond=0),
        open=OpenJob(
            connection=site.connection,
            profile=spec.profile,
            time_limit_minutes=minutes,
            stop_grace_seconds=seconds(profile.stop_grace),
            price_per_hour=profile.gpus.price_per_hour,
            budget=spec.budget.limit,
            placement=inputs_of(run, work).placement,
        ),
    )


def record_submission(status: WorkloadStatus, submission: Submission) -> None:
    record, work = submission.record, status.work
    assert record.open
    jobs = [*status.jobs, record]
    status.jobs = [job for job in jobs[:-_KEPT_JOBS] if job.open] + jobs[-_KEPT_JOBS:]
    work.attempts[record.stage] = record.attempt
    if not record.open.recovers:
        work.site, work.directory, work.code = submission.site.key, submission.site.directory, submission.code
        status.log_path = f"{work.directory}/logs/{record.stage}-{record.id}.log"


def placement_of(spec: Placement | EndpointSpec, profile: ProfileSpec, stage: Stage) -> tuple[JobResources, Scheduling]:
    own = {"prepare": profile.prepare, "evaluate": profile.evaluate}.get(stage, StagePlacement())
    # The run's time limit is chosen for a stage that can resume. The others start over.
    resumes = stage in ("train", "serve")
    of_run = spec.resources if resumes else spec.resources.model_copy(update={"time_limit": None})
    resources = _layered(JobResources, profile.resources, of_run, own.resources)
    inherited = _layered(Scheduling, profile.scheduling, spec.scheduling)
    if own.scheduling.partitions:
        inherited.constraint = inherited.reservation = None
    scheduling = _layered(Scheduling, inherited, own.scheduling)
    scheduling.exclude = profile.scheduling.exclude + spec.scheduling.exclude + own.scheduling.exclude
    if mail := scheduling.mail:  # RESULT is no event of Slurm's: see `mail`
        events = [event for event in mail.events if event != "RESULT"]
        scheduling.mail = mail.model_copy(update={"events": events}) if events else None
    return resources, scheduling


def _layered(kind: type[Layer], *layers: Model) -> Layer:
    """Each field from the last layer that sets it."""
    return kind.model_validate({key: value for layer in layers for key, value in layer.choices(kind).items()})
