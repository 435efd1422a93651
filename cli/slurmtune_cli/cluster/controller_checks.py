"""doctor's checks of a login node: Slurm's commands answer, and the controller can run as a job."""

import asyncio
import shlex
import time
from contextlib import suppress
from dataclasses import replace

from slurmtune_api.checks import failed, ok, warning
from slurmtune_api.results import Check
from slurmtune_cli.cluster.login_node import SLURM_POLL_SECONDS, LoginNode
from slurmtune_cli.output import print_message
from slurmtune_operator.slurm.commands import CommandClient, sbatch_options
from slurmtune_operator.slurm.protocol import JobRequest, NotedError

# What the controller's job does, short of a pass.
_PROBE = """#!/bin/sh
exec >"$SLURMTUNE_STORE/doctor.log" 2>&1
"$SLURMTUNE_CONTROLLER_PYTHON" -P -c 'import slurmtune_operator.standalone.controller' || exit 3
squeue --me >/dev/null && command -v sbatch scontrol scancel >/dev/null || exit 4
answer=$(sbatch --test-only {options} --wrap=true 2>&1) && exit
echo "$answer"
case $answer in *Max*Submit* | *Grp*Submit*) ;; *) exit 5 ;; esac
"""
_CANNOT_SUBMIT = 5
_BY_EXIT_CODE = {
    3: "cannot run {python}. Install slurmtune on a disk that the nodes have, or set controller.python in the profile.",
    4: "cannot use Slurm's commands. Choose other nodes with controller.scheduling in the profile.",
}


def of_login_node(cluster: LoginNode, seconds: float) -> dict[str, Check]:
    slurm = CommandClient()
    try:
        checks = {"slurm": ok(f"Slurm {asyncio.run(slurm.versions()).slurm}, as {cluster.store.profile.user}")}
    except NotedError as error:
        return {"slurm": failed(str(error))}
    try:
        cluster.store.records.create()
    except OSError as error:
        return checks | {"storage": failed(str(error))}
    try:
        return checks | {"controller": _probe(slurm, cluster.controller.check(), seconds)}
    except NotedError as error:
        return checks | {"controller": failed(f"{error} See controller.scheduling in the profile.")}


def _probe(slurm: CommandClient, request: JobRequest, seconds: float) -> Check:
    request = replace(request, name="slurmtune-doctor")
    script = _PROBE.format(options=shlex.join(sbatch_options(request)))
    job_id = asyncio.run(slurm.submit(replace(request, script=script)))
    print_message(f"Trying the controller as job {job_id}.")
    deadline = time.monotonic() + seconds
    try:
        while (job := asyncio.run(slurm.job(job_id))) and job.alive:
            if time.monotonic() > deadline:
                return failed(f"Gave up waiting for job {job_id} ({job.reason}); raise --timeout.")
            time.sleep(SLURM_POLL_SECONDS)
    finally:
        with suppress(NotedError):
            asyncio.run(slurm.cancel(job_id))
    if not job or job.state not in ("COMPLETED", "FAILED"):
        return failed(f"Job {job_id} ended as {job.state if job else 'Slurm no longer knows'}. Try again.")
    if job.state == "COMPLETED":
        found = f"runs on {job.nodes}, in the partition {job.partition}"
        return warning(f"It {found}, and briefly holds a GPU there.") if request.gpus else ok(found)
    store, python = (request.environment[f"SLURMTUNE_{name}"] for name in ("STORE", "CONTROLLER_PYTHON"))
    if job.exit_code == _CANNOT_SUBMIT:
        advice = "Choose other nodes with controller.scheduling in the profile, if any may"
        problem = f"{job.nodes} may not submit jobs, so runs move on only while a command runs"
        return warning(f"{problem}. {advice}. The log is {store}/doctor.log.")
    if cause := _BY_EXIT_CODE.get(job.exit_code or 0):
        return failed(f"{job.nodes} {cause.format(python=python)} The log is {store}/doctor.log.")
    return failed(f"{job.nodes} cannot write to {store}. Set storage.root to a folder that all nodes share.")
