"""What a job is told: its job spec, and its environment variables."""

import math

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import EnvVar
from slurmtune_api.search_paths import expand_search_path
from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_api.units import seconds, size_bytes
from slurmtune_operator.run.budget import seconds_left
from slurmtune_operator.run.site import Site
from slurmtune_operator.run.workloads import behavior_of
from slurmtune_operator.slurm.protocol import RejectedError

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin:/opt/slurm/bin"
_LARGEST_VARIABLE_BYTES = 120 * 1024  # Slurm accepts more, and then Linux refuses to start the job


def variables_of(run: Workload, site: Site) -> list[EnvVar]:
    merged: dict[str, EnvVar] = {}
    for variable in site.profile.env + run.spec.env + behavior_of(run).extra_variables():
        if variable.value and (earlier := merged.get(variable.name)) and earlier.value:
            value = expand_search_path(variable.name, variable.value, earlier.value)
            merged[variable.name] = variable.model_copy(update={"value": value})
        else:
            merged[variable.name] = variable
    return list(merged.values())


def job_spec_of(
    run: Workload, status: WorkloadStatus, site: Site, job: JobRecord, cpus: int, recovers: JobRecord | None
) -> JobSpec:
    quota, budget_seconds = site.profile.storage.quota, seconds_left(run.spec, status, job.gpus)
    return JobSpec(
        **behavior_of(run).job_spec_fields(status),
        job=job.name,
        stage=job.stage,
        recovers=recovers.name if recovers else None,
        runtime=site.runtime,
        directory=site.directory,
        scratch=site.scratch,
        cache=site.cache,
        node_local=site.node_local,
        quota_bytes=size_bytes(quota) if quota else None,
        offline=site.profile.offline,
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


def environment_of(site: Site, job_spec: JobSpec, code: str, values: dict[str, str]) -> dict[str, str]:
    # The standard folders always come last, since the job's script needs their commands.
    path = expand_search_path("PATH", f"{values.get('PATH', '')}:$PATH", _DEFAULT_PATH)
    environment = {
        **{name: expand_search_path(name, value, "") for name, value in values.items()},
        "PATH": ":".join(dict.fromkeys(path.split(":"))),
        "SLURMTUNE_SOURCE_FILES": ":".join(site.source_files),
        "SLURMTUNE_PYTHON": site.python,
        "SLURMTUNE_CODE": f"{site.directory}/code/{code}.zip",
        "SLURMTUNE_ORDER": job_spec.model_dump_json(exclude_none=True),
    }
    for name, value in environment.items():
        if len(value.encode()) > _LARGEST_VARIABLE_BYTES or "\0" in value:
            what = "The spec" if name == "SLURMTUNE_ORDER" else f"The value of {name}"
            raise RejectedError("JobRejected", f"{what} is over 120 KiB or holds a NUL, so no job can receive it.")
    return environment
