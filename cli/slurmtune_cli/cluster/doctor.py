"""Check a profile from end to end with two tiny jobs, and print the fix for what would stop or slow a run.

It goes through the operator, as a run does. The first time, the managed runtime is built, which takes minutes.
"""

import argparse
import json
import sys
import time

from slurmtune_api.base import API_VERSION
from slurmtune_api.checks import WARNING, failed, level_of, ok
from slurmtune_api.results import Check
from slurmtune_api.run import CHECKUP_ANNOTATION, FineTuneRun
from slurmtune_api.status import Note
from slurmtune_api.units import seconds
from slurmtune_cli.cluster import kubectl
from slurmtune_cli.cluster.diagnosis import CHECKS, of_profile, of_run
from slurmtune_cli.cluster.files import Files
from slurmtune_cli.cluster.kubectl import CommandError, Kubectl
from slurmtune_cli.output import print_result
from slurmtune_operator.run.site import Site

_OPERATOR_SECONDS = 45
_MARKS = {"failed": "FAILED", "warning": "WARNING"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, default=2, help="for the all-reduce, with one GPU each (%(default)s)")
    parser.add_argument("--gpus", type=int, help="in all; 0 checks CPUs alone (default: one a node)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to look for on the Hub")
    parser.add_argument("--no-hub", action="store_true", help="for a cluster that is meant to have no way there")
    parser.add_argument("--timeout", type=_duration, default="30m", help="how long to wait for the jobs (%(default)s)")
    kubectl.add_arguments(parser, with_profile=True)


def _duration(text: str) -> int:
    if not (text[:1].isdigit() and (found := seconds(text))):
        raise argparse.ArgumentTypeError("must be a duration such as 90s or 30m")
    return found


def execute(arguments: argparse.Namespace) -> int:
    cluster = Kubectl(arguments)
    profile, deadline = cluster.profile(arguments.profile), time.monotonic() + _OPERATOR_SECONDS
    while profile.status.observed_generation != profile.metadata.generation and time.monotonic() < deadline:
        time.sleep(kubectl.POLL_SECONDS)
        profile = cluster.profile(arguments.profile)
    checks = of_profile(profile)
    if all(check.passed for check in checks.values()):
        run = _checkup(cluster, arguments)
        checks |= of_run(run, site := Site.of(run, profile))
        if not isinstance(site, Note) and "runtime" in checks:
            checks["access"] = _access(cluster, site, run)
    names = [name for name in CHECKS if name != "hub" or not arguments.no_hub]
    levels = {name: level_of(checks[name]) if name in checks else "skipped" for name in names}
    details = {name: checks[name].detail.removeprefix(WARNING) if name in checks else "" for name in names}
    passed = "failed" not in levels.values()
    result = {"passed": passed, "checks": [{"name": n, "result": levels[n], "detail": details[n]} for n in names]}
    lines = (f"{_MARKS.get(levels[name], levels[name]):8}{name:11} {details[name]}".rstrip() for name in names)
    print_result(result, arguments.output, "\n".join(lines))
    return int(not passed)


def _checkup(cluster: Kubectl, arguments: argparse.Namespace) -> FineTuneRun:
    """The run as it ended, or as it was when it got stuck. It is deleted either way."""
    name, gpus = f"doctor-{arguments.profile}", arguments.nodes if arguments.gpus is None else arguments.gpus
    spec = {
        "profile": arguments.profile,
        "model": {"source": arguments.model},
        "datasets": [{"source": "/dev/null"}],
        "resources": {"gpus": gpus, "nodes": arguments.nodes if gpus else 1, "timeLimit": "10m"},
        "retries": 0,
    }
    metadata = {"name": name, "annotations": {CHECKUP_ANNOTATION: "true"}}
    checkups = (run for run in cluster.all(FineTuneRun, skip_unreadable=True) if run.metadata.name == name)
    if any(CHECKUP_ANNOTATION in run.metadata.annotations for run in checkups):
        cluster("delete", kubectl.RUNS, name, "--ignore-not-found", "--timeout=2m")
    manifest = {"apiVersion": API_VERSION, "kind": "FineTuneRun", "metadata": metadata, "spec": spec}
    cluster("create", "--filename=-", text=json.dumps(manifest))
    try:
        said, began = None, time.monotonic()
        while True:
            run, waited = cluster.run(name), time.monotonic() - began
            is_blocked = run.status.state == "Pending" and run.status.reason not in ("TenantLimit", "SubmitLimit")
            if run.is_at_rest or is_blocked or waited > (arguments.timeout if run.status.state else _OPERATOR_SECONDS):
                return run
            if run.status.message and said != (said := run.status.message):
                print(said, file=sys.stderr, flush=True)
            time.sleep(kubectl.POLL_SECONDS)
    finally:
        cluster("delete", kubectl.RUNS, name, "--ignore-not-found", "--wait=false")


def _access(cluster: Kubectl, site: Site, run: FineTuneRun) -> Check:
    try:
        Files(cluster, site).output('head -c 1 -- "$1" && : >>"$1"', str(run.status.log_path))
    except CommandError as error:
        return failed(f"{error}. logs, pull, push, report and gc need the profile's access.")
    return ok("this machine can read and write the run's files")
