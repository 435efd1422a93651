"""On a login node, download what a manifest's jobs need, for compute nodes with no network.

That is the environment or image, models, data sets and benchmarks. Jobs use the copies once the profile says
`offline: true`. Run it again to update them.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from slurmtune_api.base import Json
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.kinds import Workload
from slurmtune_api.meta import Metadata
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import Work
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.manifest import ManifestError, read_workloads
from slurmtune_cli.output import print_message, print_result
from slurmtune_operator.endpoint.serving import recipe_and_serving
from slurmtune_operator.run.job_spec import environment_of, variables_of
from slurmtune_operator.run.script import code_digest, script
from slurmtune_operator.run.site import Site
from slurmtune_operator.slurm.protocol import RejectedError
from slurmtune_operator.standalone.profile import ProfileError, load_profile, profile_path
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import IF_NO_NETWORK
from slurmtune_trainer.hub.downloads import downloads_of

_LAUNCH = "-m slurmtune_trainer.launcher\n"
# Of the caller's variables, those that reach the network. Others, such as HF_HOME, would put files where no job looks.
_INHERITED = re.compile(
    r"HOME|USER|LANG|TMPDIR|NETRC|(?i:\w+_proxy)|SSL_CERT_\w+|\w+_CA_BUNDLE|PIP_\w+|AWS_\w+|SLURM_CONF\w*"
    r"|HF_(TOKEN\w*|ENDPOINT|HUB_\w+_TIMEOUT|HUB_DISABLE_\w+)|APPTAINER_(DOCKER_\w+|AUTH_FILE)"
)
_NOTHING = {"task": "evaluate", "model": {"source": "/"}, "datasets": [{"source": os.devnull}]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", help="a manifest; without one, only the environment or image")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="a SlurmProfile; default: the one from init")


def execute(arguments: argparse.Namespace) -> int:
    only_runtime = FineTuneRun.model_validate({"metadata": Metadata(name="runtime"), "spec": _NOTHING})
    workloads = read_workloads(arguments.file) if arguments.file else [only_runtime]
    profile, done = _profile(arguments.profile), []
    with tempfile.TemporaryDirectory(prefix="slurmtune-") as folder:
        for workload in workloads:
            site = Site.of(workload, profile)
            assert isinstance(site, Site)  # every namespace is the caller's
            job_spec = _job_spec(workload, site, folder)
            if (wanted := (job_spec.serving, downloads_of(job_spec))) not in done:  # a sweep's runs need the same
                _fetch(workload, site, job_spec)
                done.append(wanted)
    if not profile.spec.offline:
        print_message("For jobs to use these copies and never try the network, set `offline: true` in the profile.")
    print_result({"cache": job_spec.cache}, arguments.output, f"All is in {job_spec.cache}.")
    return 0


def _profile(file: Path | None) -> SlurmProfile:
    if not (file or profile_path().exists()):
        raise ManifestError(f"there is no {profile_path()}. Run slurmtune init, or name a profile with --profile")
    try:
        return load_profile(file)
    except ProfileError as error:
        raise ManifestError(str(error)) from error


def _job_spec(workload: Workload, site: Site, folder: str) -> JobSpec:
    fields: Json
    if isinstance(workload, FineTuneEndpoint):
        fields = dict(zip(("recipe", "serving"), recipe_and_serving(workload, Work()), strict=True))
    else:
        fields = {"recipe": workload.spec.choices(), "evaluation": workload.spec.evaluation}
    variables = variables_of(workload, site)
    fields |= {"variables": [variable.name for variable in variables]}
    fields |= {"secret_variables": [variable.name for variable in variables if variable.value_from]}
    places = {"runtime": site.runtime, "directory": folder, "scratch": folder, "cache": site.cache}
    return JobSpec.model_validate({"job": "fetch", "stage": "prepare", **places, **fields})


def _fetch(workload: Workload, site: Site, job_spec: JobSpec) -> None:
    """With the jobs' own script, variables and Python, since those decide where each file goes."""
    variables = variables_of(workload, site)
    values = {variable.name: variable.value for variable in variables if variable.value is not None}
    values |= {name: os.environ[name] for name in job_spec.secret_variables if name in os.environ}
    try:
        environment = environment_of(site, job_spec, code_digest(), values)
    except RejectedError as error:
        raise ManifestError(str(error)) from error
    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    if "HF_HOME" in os.environ:
        inherited.setdefault("HF_TOKEN_PATH", f"{os.environ['HF_HOME']}/token")
    own = {"SLURMTUNE_CODE": f"{job_spec.directory}/code.zip", "SLURMTUNE_COMMAND_PYTHON": sys.executable}
    file = Path(job_spec.directory, "fetch.sh")
    file.write_text(script(with_source=True).replace(_LAUNCH, _LAUNCH.replace("\n", ".fetch\n")), encoding="utf-8")
    environment = inherited | environment | own
    with Popen(["/bin/sh", file], env=environment, cwd="/", stdin=DEVNULL, stdout=PIPE, stderr=STDOUT) as process:
        for line in process.stdout or ():
            print_message(line.decode(errors="replace").rstrip().replace(f" {IF_NO_NETWORK}", ""))
    if process.returncode == Exit.NO_PYTHON:
        advice = "Correct the profile's runtime.python or runtime.nodePython"
        raise InputError("PythonMissing", f"{site.python} is no Python 3.11 or later here. {advice}")
    if process.returncode:
        problem = f"not all that {workload.metadata.name} needs could be fetched"
        raise InputError("NotFetched", problem) if process.returncode == Exit.WRONG_INPUT else CommandError(problem)
