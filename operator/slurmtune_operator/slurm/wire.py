"""slurmrestd's JSON, to and from the protocol's types. One shape serves v0.0.40 to v0.0.45."""

import re
from datetime import UTC, datetime

from slurmtune_api.base import Json
from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, JobRequest, SlurmJob


def number(value: int | None) -> Json | None:
    return None if value is None else {"set": True, "number": value}


def held_job(request: JobRequest) -> Json:
    scheduling = request.scheduling
    job = {
        "name": request.name,
        "script": request.script,
        "environment": [f"{name}={value}" for name, value in request.environment.items()],
        "current_working_directory": "/",
        "standard_output": request.log_pattern,
        "hold": True,
        "comment": AWAITING_RELEASE,
        "requeue": False,
        "account": request.account,
        "minimum_nodes": request.nodes,
        "maximum_nodes": request.nodes,
        "tasks": request.tasks,
        "tres_per_task": f"gres/gpu:{request.gpus // request.tasks}" if request.gpus else None,
        "cpus_per_task": request.cpus_per_task,
        "memory_per_cpu": number(request.memory_per_cpu_mib),
        "time_limit": number(request.time_limit_minutes),
        "partition": ",".join(scheduling.partitions) or None,
        "qos": scheduling.qos,
        "excluded_nodes": scheduling.exclude,
        "constraints": scheduling.constraint,
        "reservation": scheduling.reservation,
    }
    if scheduling.mail:
        job |= {"mail_user": scheduling.mail.user, "mail_type": scheduling.mail.events}
    if request.warning_seconds:
        job |= {
            "kill_warning_signal": "USR1",
            "kill_warning_delay": number(request.warning_seconds),
            "kill_warning_flags": ["BATCH_JOB"],
        }
    return {key: value for key, value in job.items() if value not in (None, [])}


def state(flags: list[str]) -> str:
    return "COMPLETING" if "COMPLETING" in flags else flags[0]


def controller_job(job: Json, now: datetime) -> SlurmJob:
    base_state = job["job_state"][0]
    start, end = _time(job["start_time"]), _time(job["end_time"])
    if base_state in ("PENDING", "RUNNING", "SUSPENDED"):
        end = None  # until then the field holds the time limit
    run_seconds = 0.0
    if base_state != "PENDING" and start:
        # After a suspension, suspend_time is when the job went on, and pre_sus_time how long it had run.
        since = _time(job["suspend_time"]) or start
        current = 0 if base_state == "SUSPENDED" else max(((end or now) - since).total_seconds(), 0)
        run_seconds = (_value(job["pre_sus_time"]) or 0) + current
    gpus = re.search(r"gres/gpu=(\d+)", job["tres_alloc_str"])
    return SlurmJob(
        id=job["job_id"],
        name=job["name"],
        user=job["user_name"],
        state=state(job["job_state"]),
        submit_time=_time(job["submit_time"]) or now,
        reason=job["state_reason"],
        partition=job["partition"],
        comment=job["comment"],
        start_time=start,
        end_time=end,
        run_seconds=run_seconds,
        time_limit_minutes=_value(job["time_limit"]),
        gpus=int(gpus[1]) if gpus else None,
        nodes=job["nodes"],
        failed_node=job["failed_node"],
        exit_code=_value(job["exit_code"]["return_code"]),
        signal=_value(job["exit_code"]["signal"]["id"]),
        restarts=job["restart_cnt"],
    )


def accounted_job(job: Json, now: datetime) -> SlurmJob:
    times = job["time"]
    return SlurmJob(
        id=job["job_id"],
        name=job["name"],
        user=job["user"],
        state=state(job["state"]["current"]),
        submit_time=_time(times["submission"]) or now,
        comment=job["comment"]["job"],
        from_accounting=True,
        start_time=_time(times["start"]),
        end_time=_time(times["end"]),
        run_seconds=times["elapsed"],
        gpus=_gpu_count(job["tres"]["allocated"]),
        nodes=job["nodes"].removeprefix("None assigned"),
        failed_node=job["failed_node"],
        exit_code=_value(job["exit_code"]["return_code"]),
        signal=_value(job["exit_code"]["signal"]["id"]),
        restarts=job.get("restart_cnt", 0),
        cancelled_by_user=job["kill_request_user"] not in ("", "root", "slurm"),  # Slurm cancels under those names
    )


def qos_limits(qos: Json) -> tuple[int | None, int | None]:
    """The most GPUs and minutes that one job can ever get."""
    most = qos["limits"]["max"]
    lists = [most["tres"]["total"], *(most["tres"]["per"][holder] for holder in ("job", "user", "account"))]
    caps = [cap for cap in map(_gpu_count, lists) if cap is not None]
    return min(caps, default=None), _value(most["wall_clock"]["per"]["job"])


def _gpu_count(resources: list[Json]) -> int | None:
    return next((item["count"] for item in resources if (item["type"], item["name"]) == ("gres", "gpu")), None)


def _value(field: Json | int) -> int | None:
    if isinstance(field, int):
        return field
    return field["number"] if field["set"] and not field["infinite"] else None


def _time(field: Json | int) -> datetime | None:
    seconds = _value(field)
    return datetime.fromtimestamp(seconds, UTC) if seconds and seconds < 2**32 - 2 else None
