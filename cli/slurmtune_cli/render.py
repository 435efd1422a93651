"""Print one script for sbatch that does a whole run, and keeps no record of it.

Its first job has no GPU, and each job submits the next. Submit the same script again to go on after a failure.
"""

import argparse
import base64
import getpass
import json
import shlex
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from slurmtune_api.results import Stage
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Note, RunStatus
from slurmtune_cli.manifest import ManifestError, read_profile, read_runs, select_runs
from slurmtune_cli.output import print_result
from slurmtune_operator.mail.due import result_address
from slurmtune_operator.run.job_spec import variables_of
from slurmtune_operator.run.jobs import plan_submission
from slurmtune_operator.run.site import Site
from slurmtune_operator.slurm.commands import sbatch_options
from slurmtune_operator.slurm.protocol import JobRequest, RejectedError

_SCRIPT_VARIABLES = ("SLURMTUNE_PYTHON", "SLURMTUNE_CODE", "SLURMTUNE_SOURCE_FILES")
_LAUNCH = 'exec "$SLURMTUNE_PYTHON" -m slurmtune_trainer.launcher\n'
_CHAIN = """exec "$SLURMTUNE_PYTHON" -m slurmtune_trainer.launcher.chain "$0" <<'-END'\n{}-END\n"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; its paths must be those of the cluster")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="a SlurmProfile; default: the one in the manifest")
    parser.add_argument("--name", help="which run of the file")
    parser.add_argument("--user", help="for {user} in paths; default: the profile's tenant, or you")


def execute(arguments: argparse.Namespace) -> int:
    run, *others = select_runs(read_runs(arguments.file), arguments.name)
    if others:
        raise ManifestError(f"{arguments.file} holds several runs. Choose one with --name")
    if run.spec.model.from_run:
        raise ManifestError("model.fromRun needs slurmtune submit. Or give the parent's result as model.adapter")
    if run.spec.teacher_run:
        raise ManifestError("distill.teacher.fromRun needs slurmtune submit. Or give that result as source and adapter")
    tenant = {"namespace": run.metadata.namespace, "user": arguments.user or getpass.getuser()}
    profile = read_profile(arguments.profile or arguments.file, run.spec.profile, tenant, bool(arguments.user))
    site = Site.of(run, profile)
    if isinstance(site, Note):
        raise ManifestError(site.message)
    if result_address(run, site):
        problem = "RESULT in scheduling.mail.events needs slurmtune submit"
        raise ManifestError(f"{problem}. Take it out of the run or the profile, or give the run END or FAIL")
    try:
        script = _script(run, site)
    except RejectedError as error:
        raise ManifestError(str(error)) from error
    print_result({"script": script, "directory": site.directory}, arguments.output, script.removesuffix("\n"))
    return 0


def _script(run: FineTuneRun, site: Site) -> str:
    """As in the operator's jobs, the spec travels encoded. What Slurm has to read is quoted."""
    run.spec.budget.cap(site.tenant.limits.max_run_gpu_hours)
    variables = variables_of(run, site)
    values = {variable.name: variable.value for variable in variables if variable.value is not None}

    def request(stage: Stage, scoring_gpus: int = 0) -> JobRequest:
        status = RunStatus()
        status.work.scoring_gpus = scoring_gpus
        return plan_submission(run, status, site, stage, None, values, datetime.now(UTC)).request

    scoring = range(site.profile.gpus.per_node + 1 if run.spec.resources.gpus else 1)
    requests = {"prepare-0": request("prepare"), "train": request("train")}
    requests |= {f"evaluate-{gpus}": request("evaluate", gpus) for gpus in scoring}
    jobs = {name: _job(run, one, name.partition("-")[0]) for name, one in requests.items()}
    first = requests["prepare-0"]
    chain = {
        "jobs": jobs,
        "environment": values,
        "secrets": [variable.name for variable in variables if variable.value_from],
        "budget": run.spec.budget.limit,
        "hasGpus": bool(run.spec.resources.gpus),
    }
    header = [f"#SBATCH {shlex.quote(option)}\n" for option in jobs["prepare-0"]["options"]]
    header += [f"export {name}={shlex.quote(first.environment[name])}\n" for name in _SCRIPT_VARIABLES]
    shebang, body = first.script.split("\n", 1)
    body = body.replace(_LAUNCH, _CHAIN.format(base64.encodebytes(json.dumps(chain).encode()).decode()))
    return f"{shebang}\n{''.join(header)}{body}"


def _job(run: FineTuneRun, request: JobRequest, stage: str) -> dict[str, Any]:
    given = sbatch_options(replace(request, name=f"{run.metadata.name}-{stage}"))
    if odd := next((option for option in given if not option.isprintable()), None):
        raise ManifestError(f"{odd!r} holds a control character, which no script's header can")
    job_spec = json.loads(request.environment["SLURMTUNE_ORDER"])
    return {"options": [*given, "--requeue", "--export=ALL"], "order": job_spec}
