"""Follows a run, sweep or endpoint until nothing more will happen by itself."""

import math
import shlex
import socket
import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.live import Live

from slurmtune_api.base import Json
from slurmtune_api.endpoint import SERVICE_PORT, FineTuneEndpoint
from slurmtune_api.kinds import Subject
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import UnreachableError
from slurmtune_cli.cluster.views import view
from slurmtune_cli.output import print_message, print_text

_OUTAGE_SECONDS = 300


def up_to_date(subject: Subject) -> Subject:
    """Until the operator has seen the last edit, status is about another spec, and so is left out."""
    if subject.is_seen:
        return subject
    pending = type(subject.status)(state="Pending", message="This spec has yet to be reconciled.")
    return subject.model_copy(update={"status": pending})


def is_done(subject: Subject) -> bool:
    """Whether it has become what it was meant to."""
    return subject.is_seen and subject.status.state in ("Succeeded", "Serving")


def needed_runs(subject: Subject) -> list[str]:
    if isinstance(subject, FineTuneEndpoint):
        return subject.spec.runs
    spec = subject.spec.template if isinstance(subject, FineTuneSweep) else subject.spec
    return spec.earlier_runs


def updates(
    cluster: Cluster, subject: Subject, seconds: float = math.inf, *, gives_up: bool = False
) -> Iterator[Subject]:
    """The last is at rest or serves. With `gives_up`, it may also wait for a run that has failed or is suspended.

    It outlasts a restart of Kubernetes.
    """
    answered = time.monotonic()
    deadline = answered + seconds
    yield up_to_date(subject)
    while not (subject.is_at_rest or is_done(subject)):
        try:
            if gives_up and _waits_in_vain(cluster, subject):
                return
            if (left := deadline - time.monotonic()) <= 0:
                state = up_to_date(subject).status.state
                raise TimeoutError(f"{subject.metadata.name} is still {state} after {seconds:g} seconds. It goes on.")
            cluster.pause(left)
            subject, answered = cluster.again(subject), time.monotonic()
        except UnreachableError:
            if time.monotonic() > min(answered + _OUTAGE_SECONDS, deadline):
                raise
            cluster.pause()
        yield up_to_date(subject)


def _waits_in_vain(cluster: Cluster, subject: Subject) -> bool:
    if not (subject.is_seen and subject.status.reason == "WaitingForRun"):
        return False
    needed = (cluster.get(FineTuneRun, name) for name in needed_runs(subject))
    return any(run and run.is_at_rest and not is_done(run) for run in needed)


def show_live(subjects: Iterable[Subject], console: Console) -> Subject:
    """Returns the last."""
    with Live(console=console, auto_refresh=False) as live:
        for subject in subjects:
            live.update(view(subject), refresh=True)
    return subject


def show_lines(subjects: Iterable[Subject], prefix: str = "") -> Subject:
    """One on standard error for each change. Returns the last."""
    printed = ""
    for subject in subjects:
        if printed != (printed := f"{prefix}{subject.status.state or 'Pending'}: {subject.status.message or ''}"):
            print_message(printed)
    return subject


def tunnel_to(cluster: Cluster, subject: Subject) -> str | None:
    """The command that brings an endpoint to the user's own machine."""
    if not (cluster.is_login_node and isinstance(subject, FineTuneEndpoint) and subject.status.address):
        return None
    site = cluster.site(subject.spec.profile)
    host = (site.access and site.access.ssh) or f"{{user}}@{socket.gethostname()}"
    forward = f"{SERVICE_PORT}:{subject.status.address}"
    return shlex.join(["ssh", "-N", "-L", forward, host.replace("{user}", site.tenant.user)])


def say_how_to_reach(cluster: Cluster, subject: Subject) -> None:
    if tunnel := tunnel_to(cluster, subject):
        print_text(f"To reach it at http://localhost:{SERVICE_PORT}/v1, run this on your own machine: {tunnel}")


def status_fields(subject: Subject) -> Json:
    return subject.status.model_dump(mode="json", exclude_none=True, exclude={"work"})
