"""submit and get, and the handle that they return."""

import math
import os
from argparse import Namespace
from collections import deque
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from slurmtune._errors import InputError, RunError, public_errors
from slurmtune._manifests import Manifest, documents_of
from slurmtune_api.kinds import SHORT_NAMES, Subject
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster import connection, submission
from slurmtune_cli.cluster.base import KINDS, Cluster
from slurmtune_cli.cluster.follow import is_done, show_lines, up_to_date, updates
from slurmtune_cli.cluster.logs import read_logs
from slurmtune_cli.cluster.pull import Parts, pull
from slurmtune_cli.manifest import name_of
from slurmtune_cli.output import print_message

StatusT = TypeVar("StatusT", covariant=True)


class Handle(Generic[StatusT]):
    """A run, sweep or endpoint on a cluster. It holds only the name, so every method asks anew.

    Its status is a RunStatus, a SweepStatus or an EndpointStatus of slurmtune_api. Annotate a variable as
    `Handle[RunStatus]` to have that checked.
    """

    def __init__(self, cluster: Cluster, subject: Subject) -> None:
        """Internal. Use `submit` or `get`."""
        self._cluster, self._subject = cluster, subject
        self.kind: str = subject.kind
        self.name: str = subject.metadata.name
        self.namespace: str = subject.metadata.namespace

    def __repr__(self) -> str:
        return f"<{self.kind} {self.namespace}/{self.name}>"

    def status(self) -> StatusT:
        """How it stands now. Until the operator has seen the last edit, that is Pending, with no result."""
        with public_errors():
            return cast(StatusT, up_to_date(self._now()).status)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> StatusT:
        """Returns the status once it has succeeded, or serves. `progress` prints each change to standard error.

        Raises RunError if it fails or is suspended, and TimeoutError after `timeout` seconds. Neither a timeout nor an
        interrupt stops the work.
        """
        with public_errors():
            seconds = math.inf if timeout is None else timeout
            subjects = updates(self._cluster, self._now(), seconds, gives_up=True)
            last = show_lines(subjects, f"{self.name}: ") if progress else deque(subjects, maxlen=1).pop()
        if not is_done(last):
            raise RunError(self.name, last.status)
        return cast(StatusT, last.status)

    def logs(self, *, all_jobs: bool = False) -> str:
        """The log of the newest job that has started, or of all. For a sweep, that of its best run."""
        with public_errors():
            subject = self._now()
            workload = self._cluster.run(self._reference) if isinstance(subject, FineTuneSweep) else subject
            return read_logs(self._cluster, workload, of_all_jobs=all_jobs)

    def pull(
        self,
        to: str | os.PathLike[str] | None = None,
        *,
        model: bool = False,
        answers: bool = True,
        step: int | None = None,
        fingerprint: str | None = None,
    ) -> Path:
        """Fetches the adapter with its answers, or the predictions, into a new folder, and returns that.

        For a sweep, those of its best run. `model` takes the merged model, `answers=False` only the weights, `step` a
        snapshot, and `fingerprint` an earlier result, as in `status().history`.
        """
        with public_errors():
            self._cluster.advance()
            name = f"{self._reference}@{fingerprint}" if fingerprint else self._reference
            parts = Parts(model=model, no_answers=not answers, step=step)
            return pull(self._cluster, name, Path(to).expanduser() if to else None, parts)[0]

    def _now(self) -> Subject:
        self._cluster.advance()
        return self._cluster.again(self._subject)

    @property
    def _reference(self) -> str:
        return next(f"{short}/{self.name}" for short, kind in SHORT_NAMES.items() if isinstance(self._subject, kind))


def submit(
    manifest: Manifest,
    *,
    name: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
) -> Handle[Any]:
    """Pushes the files that relative paths name, applies the manifest, and returns at once.

    A changed manifest edits the run, and an unchanged one trains nothing again. Of a file with several documents it
    applies all and returns the last, unless `name` picks one. `context` and `kubeconfig` are kubectl's,
    and mean Kubernetes also on a login node.
    """
    with public_errors():
        documents, file = documents_of(manifest, name)
        if name:
            documents = [one for one in documents if name_of(one) == name]
            if not documents:
                raise InputError(f"{file} holds nothing named {name}.", "InvalidManifest")
        last = submission.submit(_cluster(namespace, context, kubeconfig), documents, file, print_message)[-1]
        return Handle(last.cluster, last.subject)


def get(
    name: str,
    *,
    namespace: str | None = None,
    context: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
) -> Handle[Any]:
    """The run, sweep or endpoint of that name. Where kinds share one, write fts/NAME or fte/NAME."""
    with public_errors():
        cluster = _cluster(namespace, context, kubeconfig)
        return Handle(cluster, cluster.find(name, *KINDS))


def _cluster(namespace: str | None, context: str | None, kubeconfig: str | os.PathLike[str] | None) -> Cluster:
    file = Path(kubeconfig).expanduser().absolute() if kubeconfig else None
    return connection.connect(Namespace(namespace=namespace, context=context, kubeconfig=file))
