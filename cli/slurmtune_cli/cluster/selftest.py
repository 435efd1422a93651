"""The client's side of `doctor --train`: it fetches the self-test's results, and cleans up after a broken one."""

from pydantic import ValidationError

from slurmtune_api.checks import failed, warning
from slurmtune_api.results import Check
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.output import print_message
from slurmtune_operator.run.site import Site
from slurmtune_trainer.stages.selftest.results import SelfTest, results_file, work_folder


def outcome(cluster: Cluster, site: Site, run: FineTuneRun) -> tuple[Check, SelfTest | None]:
    status = run.status
    if status.state == "Succeeded":
        if not (check := (status.checks or {}).get("training")):
            return failed("The operator is older than this command, and has no self-test. Upgrade it."), None
    else:
        waited = "" if run.is_at_rest or status.state == "Pending" else "Gave up waiting; raise --timeout. "
        advice = " Choose --gpus and --nodes." if status.reason == "JobRejected" else ""
        log = f" The log is {status.log_path}." if status.failure else ""
        check = failed(f"{waited}{status.message}{advice}{log}")
    jobs = [job.name for job in status.jobs if job.stage == "train" and job.start_time]
    file = results_file(site.directory, jobs[-1]) if jobs else ""
    try:
        text = file and cluster.files(site).output('exec cat -- "$1"', file)
        return check, SelfTest.model_validate_json(text) if text else None
    except (CommandError, ValidationError):
        if status.state != "Succeeded":
            return check, None
        level = warning if check.passed else failed
        return level(f"{check.detail.removeprefix('Warning: ')}. This machine cannot read the details in {file}."), None


def clean_up(cluster: Cluster, site: Site, name: str) -> None:
    """The job does this itself if it gets to its end."""
    print_message("Removing the self-test's files.")
    try:
        if run := cluster.get(FineTuneRun, name):
            cluster.wait_until_gone(run, 120)  # until then, its job may write
        cluster.files(site).output('exec rm -rf -- "$1"', work_folder(site.scratch))
    except CommandError:
        print_message(f"{work_folder(site.scratch)} may be left. slurmtune gc --delete removes it.")
