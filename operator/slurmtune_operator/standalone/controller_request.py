"""What the controller's job runs, with which Python and variables, and where it may go."""

import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.placement import Placement, Scheduling
from slurmtune_operator.run.jobs import placement_of
from slurmtune_operator.slurm.commands import CommandClient
from slurmtune_operator.slurm.protocol import JobRequest
from slurmtune_operator.standalone.store import Store

# Slurm fails a job whose log it cannot open, as on a full disk, so the script opens it.
_SCRIPT = """#!/bin/sh
true 2>/dev/null >>"$SLURMTUNE_STORE/controller.log" && exec >>"$SLURMTUNE_STORE/controller.log" 2>&1
exec "$SLURMTUNE_CONTROLLER_PYTHON" -P -m slurmtune_operator.standalone "$SLURMTUNE_STORE" "$SLURM_JOB_ID"
"""
# What starts this Python and finds Slurm's commands. The caller's other variables may hold secrets.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_VARIABLES = ("HOME", "USER", "PYTHONHOME", "PYTHONUSERBASE", "SLURM_CONF", "SLURM_CONF_SERVER")
_MEMORY_MIB, _MINUTES = 512, 10


def log_path(store: Store) -> Path:
    return store.records.folder / "controller.log"


def job_name(store: Store) -> str:
    return f"slurmtune-controller-{digest(str(store.records.folder))[:8]}"


def controller_python(store: Store) -> str:
    chosen = store.profile.spec.controller.python
    return chosen.replace("{user}", store.profile.user) if chosen else sys.executable


def controller_request(store: Store) -> JobRequest:
    spec = store.profile.spec
    scheduling = spec.controller.scheduling or placement_of(Placement(), spec, "prepare")[1]
    accounts = [spec.tenant("default").account, *(tenant.account for tenant in spec.tenants)]
    return JobRequest(
        name=job_name(store),
        script=_SCRIPT,
        environment=_environment(store),
        log_pattern="/dev/null",
        account=next(filter(None, accounts), None),
        gpus=0 if spec.controller.scheduling else spec.min_gpus,
        nodes=1,
        tasks=1,
        cpus_per_task=1,
        memory_per_cpu_mib=_MEMORY_MIB,
        time_limit_minutes=_MINUTES,
        warning_seconds=None,
        scheduling=scheduling.model_copy(update={"mail": None}),
    )


async def placements(store: Store, slurm: CommandClient) -> AsyncIterator[JobRequest]:
    """The best first. Slurm is asked for its partitions only if that one will not do."""
    yield (first := controller_request(store))
    if store.profile.spec.controller.scheduling:
        return
    tried, bare = [first.scheduling], Scheduling(exclude=store.profile.spec.scheduling.exclude)
    for partition in await slurm.partitions():
        for base in (first.scheduling, bare):
            if (scheduling := base.model_copy(update={"partitions": [partition]})) not in tried:
                tried.append(scheduling)
                yield replace(first, scheduling=scheduling)


def _environment(store: Store) -> dict[str, str]:
    environment = {name: os.environ[name] for name in (*_SEARCH_PATHS, *_VARIABLES) if os.getenv(name)}
    for name in environment.keys() & _SEARCH_PATHS:  # the job starts in another folder
        environment[name] = ":".join(str(Path(one).absolute()) for one in environment[name].split(":") if one)
    if (python := controller_python(store)) != sys.executable:
        environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    return environment | {"SLURMTUNE_STORE": str(store.records.folder), "SLURMTUNE_CONTROLLER_PYTHON": python}
