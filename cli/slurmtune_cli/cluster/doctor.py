"""Check a profile from end to end with two tiny jobs, and print the fix for what would stop or slow a run.

It takes the same way as a run. The first time, the managed runtime is built, which takes minutes.
With --train, two more jobs train, resume and score small random models, by each method and layout.
"""

import argparse
import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

from slurmtune_api.base import API_VERSION, Json
from slurmtune_api.checks import WARNING, failed, level_of, ok
from slurmtune_api.job_spec import SELFTEST_PREFIX
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.results import Check
from slurmtune_api.run import CHECKUP_ANNOTATION, FineTuneRun
from slurmtune_api.status import Note
from slurmtune_api.units import seconds
from slurmtune_cli.cluster import connection, selftest
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.controller_checks import of_login_node
from slurmtune_cli.cluster.diagnosis import CHECKS, LOGIN_NODE_CHECKS, of_profile, of_run, on_a_login_node
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.login_node import LoginNode
from slurmtune_cli.output import print_message, print_result
from slurmtune_operator.run.site import Site
from slurmtune_operator.standalone.triggers import NOT_FROM_A_NODE
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.stages.selftest.results import SelfTest
from slurmtune_trainer.stages.selftest.table import MARKS, table

_OPERATOR_SECONDS, _DELETE_SECONDS = 45, 120
_PASSING = ("TenantLimit", "SubmitLimit", NOT_FROM_A_NODE)
_CHECKUP_MINUTES, _SELFTEST_SPARE_MINUTES = 10, 20  # the spare ones are for starting, and for cases that hang


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, default=2, help="to run on (%(default)s)")
    parser.add_argument("--gpus", type=int, help="in all; 0 checks CPUs alone (default: one a node; to train, two)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to look for on the Hub")
    parser.add_argument("--no-hub", action="store_true", help="for a cluster that is meant to have no way there")
    parser.add_argument("--timeout", type=_duration, default="30m", help="how long to wait for the jobs (%(default)s)")
    parser.add_argument("--train", action="store_true", help="also train small random models on those GPUs")
    parser.add_argument("--for", dest="seconds", metavar="TIME", type=_duration, default="5m", help="to train (5m)")
    parser.add_argument(
        "--file", type=Path, default="slurmtune-doctor.json", help="where --train writes its results (%(default)s)"
    )
    connection.add_arguments(parser, with_profile=True)


def _duration(text: str) -> int:
    if not (text[:1].isdigit() and (found := seconds(text))):
        raise argparse.ArgumentTypeError("must be a duration such as 90s or 30m")
    return found


def execute(arguments: argparse.Namespace) -> int:
    if arguments.train and (arguments.file.is_dir() or not os.access(arguments.file.parent, os.W_OK)):
        raise InputError("FileNotWritable", f"cannot write {arguments.file}. Name another with --file")
    cluster, trained = connection.connect(arguments), None
    checks = _way_to_slurm(cluster, arguments)
    profile = cluster.profile(arguments.profile)
    if all(check.passed for check in checks.values()):
        gpus = arguments.nodes if arguments.gpus is None else arguments.gpus
        run = _checkup(cluster, arguments, _run_name(cluster, "doctor", arguments.profile), gpus)
        found = of_run(run, site := Site.of(run, profile))
        checks |= on_a_login_node(found) if cluster.is_login_node else found
        if not isinstance(site, Note) and "runtime" in checks:
            checks["access"] = _access(cluster, site, run)
            if arguments.train and run.status.state == "Succeeded":
                checks["training"], trained = _train(cluster, arguments, profile)
    names: tuple[str, ...] = LOGIN_NODE_CHECKS if cluster.is_login_node else CHECKS
    names = (*(name for name in names if name != "hub" or not arguments.no_hub), *["training"] * arguments.train)
    levels = {name: level_of(checks[name]) if name in checks else "skipped" for name in names}
    details = {name: checks[name].detail.removeprefix(WARNING) if name in checks else "" for name in names}
    passed = "failed" not in levels.values()
    listed = [{"name": name, "result": levels[name], "detail": details[name]} for name in names]
    result: Json = {"passed": passed, "checks": listed}
    lines = [f"{MARKS.get(levels[n], levels[n]):8}{n:11} {details[n]}".rstrip() for n in names]
    if trained:
        result["training"] = trained.model_dump(mode="json", exclude_none=True)
        lines += ["", *table(trained)]
    print_result(result, arguments.output, "\n".join(lines))
    if arguments.train:
        arguments.file.write_text(json.dumps({"slurmtune": version("slurmtune")} | result, indent=2), encoding="utf-8")
        print_message(f"To report a problem, attach {arguments.file}.")
    return int(not passed)


def _way_to_slurm(cluster: Cluster, arguments: argparse.Namespace) -> dict[str, Check]:
    if isinstance(cluster, LoginNode):
        return of_login_node(cluster, arguments.timeout)
    profile, deadline = cluster.profile(arguments.profile), time.monotonic() + _OPERATOR_SECONDS
    while profile.status.observed_generation != profile.metadata.generation and time.monotonic() < deadline:
        cluster.pause()
        profile = cluster.profile(arguments.profile)
    return of_profile(profile)


def _run_name(cluster: Cluster, word: str, profile: str) -> str:
    """Users of a login node may share a root, where a name is one user's."""
    return f"{word}-{os.getuid() if cluster.is_login_node else profile}"


def _train(cluster: Cluster, arguments: argparse.Namespace, profile: SlurmProfile) -> tuple[Check, SelfTest | None]:
    """Two GPUs on each of two nodes are the fewest that allow every layout."""
    gpus = arguments.nodes * min(2, profile.spec.gpus.per_node) if arguments.gpus is None else arguments.gpus
    name = _run_name(cluster, "selftest", arguments.profile)
    if isinstance(site := Site.named(cluster.namespace, name, arguments.profile, profile), Note):
        return failed(site.message), None
    try:
        run = _checkup(cluster, arguments, name, gpus, arguments.seconds)
    except KeyboardInterrupt:
        selftest.clean_up(cluster, site, name)
        raise
    if run.status.state != "Succeeded":
        selftest.clean_up(cluster, site, name)
    return selftest.outcome(cluster, site, run)


def _checkup(
    cluster: Cluster, arguments: argparse.Namespace, name: str, gpus: int, selftest_seconds: int = 0
) -> FineTuneRun:
    """The run as it ended, or as it was when it got stuck. It is deleted either way."""
    minutes = selftest_seconds // 60 + _SELFTEST_SPARE_MINUTES if selftest_seconds else _CHECKUP_MINUTES
    spec = {
        "profile": arguments.profile,
        "model": {"source": arguments.model},
        "datasets": [{"source": "/dev/null"}],
        "resources": {"gpus": gpus, "nodes": arguments.nodes if gpus else 1, "timeLimit": f"{minutes}m"},
        "retries": 0,
    }
    kind = f"{SELFTEST_PREFIX}{selftest_seconds}" if selftest_seconds else "true"
    metadata = {"name": name, "annotations": {CHECKUP_ANNOTATION: kind}}
    if earlier := cluster.get(FineTuneRun, name):
        if CHECKUP_ANNOTATION not in earlier.metadata.annotations:
            raise CommandError(f"doctor needs the name {name}, which a run of yours has. Delete that first")
        cluster.delete(FineTuneRun, name)
        cluster.wait_until_gone(earlier, _DELETE_SECONDS)
    manifest = {"apiVersion": API_VERSION, "kind": "FineTuneRun", "metadata": metadata, "spec": spec}
    cluster.apply(manifest)
    try:
        cluster.advance()
        said, began = None, time.monotonic()
        while True:
            run, waited = cluster.run(name), time.monotonic() - began
            is_blocked = run.status.state == "Pending" and run.status.reason not in _PASSING
            patience = arguments.timeout + selftest_seconds if run.status.state else _OPERATOR_SECONDS
            if run.is_at_rest or is_blocked or waited > patience:
                return run
            if run.status.message and said != (said := run.status.message):
                print(said, file=sys.stderr, flush=True)
            cluster.pause()
    finally:
        cluster.delete(FineTuneRun, name)
        cluster.advance()


def _access(cluster: Cluster, site: Site, run: FineTuneRun) -> Check:
    try:
        cluster.files(site).output('head -c 1 -- "$1" && : >>"$1"', str(run.status.log_path))
    except CommandError as error:
        return failed(f"{error}. logs, pull, push, report and gc need the profile's access.")
    return ok("this machine can read and write the run's files")
