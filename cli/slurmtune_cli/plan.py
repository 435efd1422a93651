"""Say whether a FineTuneRun will work and what it needs, without downloading weights or using a GPU."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_api.run import FineTuneRun
from slurmtune_api.units import size_bytes
from slurmtune_cli.manifest import ManifestError, ProfileLimits, read_limits, read_runs, select_runs
from slurmtune_cli.output import print_result, print_text

if TYPE_CHECKING:
    from slurmtune_trainer.stages.preview import Preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("--profile", type=Path, help="a SlurmProfile, for the GPUs and the quota (the one in FILE)")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N rows, with trained text in ⟦ ⟧")
    parser.add_argument("--name", help="only this run of the file")


def execute(arguments: argparse.Namespace) -> int:
    all_runs = read_runs(arguments.file)
    runs = select_runs(all_runs, arguments.name)
    results: dict[str, dict[str, Any]] = {}
    shown = []
    for run in runs:
        limits = read_limits(arguments.profile or arguments.file, run.spec.profile, required=bool(arguments.profile))
        found = plan_run(run, limits, all_runs, arguments.show)
        results[run.metadata.name] = {"data": found.data.wire(), "plan": found.plan.wire(), "warnings": found.warnings}
        if found.rows and arguments.output == "json":
            results[run.metadata.name]["rows"] = found.rows
        else:
            shown += [f"--- {run.metadata.name}, row {number}\n{row}" for number, row in enumerate(found.rows, 1)]
    print_result(results if len(runs) > 1 else results[run.metadata.name], arguments.output)
    for row in shown:
        print_text(row)
    return 0


def plan_run(
    run: FineTuneRun, limits: ProfileLimits | None = None, others: Sequence[FineTuneRun] = (), show: int = 0
) -> "Preview":
    """Raises InputError if the run cannot work. Its parent (model.fromRun) is looked for in `others`."""
    from slurmtune_cli.local import environment_of

    with environment_of(run), tempfile.TemporaryDirectory() as folder:
        from slurmtune_trainer.stages.preview import preview  # the Hub's client reads env as it is imported

        return preview(_job_spec(run, others, limits or ProfileLimits(), folder), max(show, 0))


def _job_spec(run: FineTuneRun, all_runs: Sequence[FineTuneRun], limits: ProfileLimits, folder: str) -> JobSpec:
    spec = run.spec
    quota = limits.storage and limits.storage.quota
    return JobSpec(
        job="plan",
        stage="prepare",
        recipe=_without_parent(run, {other.metadata.name: other for other in all_runs}),
        evaluation=spec.evaluation,
        output=spec.output,
        checkpoint=spec.checkpoint,
        directory=folder,
        scratch=folder,
        cache=folder,
        quota_bytes=size_bytes(quota) if quota else None,
        hardware=Hardware.of(spec, limits.gpus),
    )


def _without_parent(run: FineTuneRun, by_name: dict[str, FineTuneRun]) -> Recipe:
    """The parent may not have run yet. Its result has the shape of its own model and adapter, which is enough."""
    recipe, name = Recipe.model_validate(run.spec.choices(Recipe)), run.spec.model.from_run
    if name in by_name:
        from slurmtune_trainer.stages.lineage import inherit_from_parent
        from slurmtune_trainer.stages.predict_prepare import asked_like

        parent = _without_parent(by_name[str(name)], by_name)
        recipe = inherit_from_parent(recipe, parent, parent.model.choices() | {"fromScratch": False, "fromRun": None})
        return asked_like(recipe, parent) if recipe.predicts else recipe
    if not recipe.model.source:
        raise ManifestError(f"to plan {run.metadata.name}, put the run {name} in the same file, or set model.source")
    return recipe
