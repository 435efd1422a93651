"""plan and run, on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from slurmtune._errors import InputError, RunError, public_errors
from slurmtune._manifests import Manifest, documents_of
from slurmtune_api.exits import Exit
from slurmtune_api.results import DataSummary, Plan
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_cli.extras import require_trainer
from slurmtune_cli.manifest import read_limits, runs_among, select_runs
from slurmtune_cli.plan import plan_run


@dataclass(frozen=True)
class Preview:
    """What `plan` found."""

    data: DataSummary
    """The rows and tokens."""
    plan: Plan
    """The steps, the layout, and the memory, storage and time that they need."""
    warnings: list[str]
    """What may not be meant, such as fields that are left out."""
    rows: list[str]
    """The first `show` rows as the model sees them, with the trained text in ⟦ ⟧."""


def plan(
    manifest: Manifest, *, name: str | None = None, show: int = 0, profile: str | os.PathLike[str] | None = None
) -> Preview:
    """Says whether a run will work and what it needs, without downloading weights or using a GPU.

    Of a file with several runs it plans all and returns the last, unless `name` picks one. `profile` is a file with a
    SlurmProfile, for its GPUs and quota. Raises InputError if the run cannot work.
    """
    with public_errors():
        runs = _runs(manifest, name)
        limits_file = profile or (manifest if isinstance(manifest, str | os.PathLike) else None)
        for one in select_runs(runs, name):
            file = Path(limits_file).expanduser() if limits_file else None
            limits = read_limits(file, one.spec.profile, required=bool(profile)) if file else None
            found = plan_run(one, limits, runs, show)
        return Preview(found.data, found.plan, found.warnings, found.rows)


def run(
    manifest: Manifest,
    *,
    name: str | None = None,
    root: str | os.PathLike[str] = "slurmtune-runs",
    progress: bool = True,
) -> RunStatus:
    """Prepares, trains and scores a run on this machine, and returns its status. Results go under `root`.

    Of a file with several runs it runs all and returns the last, unless `name` picks one. Raises InputError if the
    input is wrong, and RunError if the run does not succeed. An interrupt saves a checkpoint and is then raised, and
    the same call goes on from there.
    """
    with public_errors():
        runs = select_runs(_runs(manifest, name), name)
        from slurmtune_cli.local import ProgressBar, run_here

        for one in runs:
            if progress:
                with ProgressBar() as bar:
                    status, code = run_here(one, Path(root).expanduser(), bar)
            else:
                status, code = run_here(one, Path(root).expanduser())
            if code == Exit.STOPPED:
                raise KeyboardInterrupt
            if code == Exit.WRONG_INPUT:
                raise InputError(str(status.message), status.reason)
            if status.state != "Succeeded":
                raise RunError(one.metadata.name, status)
        return status


def _runs(manifest: Manifest, name: str | None) -> list[FineTuneRun]:
    require_trainer()
    documents, file = documents_of(manifest, name)
    kinds = [document.get("kind") for document in documents]
    if "FineTuneSweep" in kinds and "FineTuneRun" not in kinds:
        raise InputError("plan and run take runs. For a sweep, use submit, or the command line.", "InvalidManifest")
    return runs_among(documents, file)
