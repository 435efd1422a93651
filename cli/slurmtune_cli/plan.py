"""Say whether a FineTuneRun will work and what it needs, without downloading weights or using a GPU."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_api.run import FineTuneRun
from slurmtune_api.units import size_bytes
from slurmtune_cli.manifest import ManifestError, read_limits, read_runs, select_runs
from slurmtune_cli.output import print_result, print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("--profile", type=Path, help="a SlurmProfile, for the GPUs and the quota (the one in FILE)")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N rows, with trained text in ⟦ ⟧")
    parser.add_argument("--name", help="only this run of the file")


def execute(arguments: argparse.Namespace) -> int:
    all_runs = read_runs(arguments.file)
    runs = select_runs(all_runs, arguments.name)
    from slurmtune_cli.local import environment_of

    results: dict[str, dict[str, Any]] = {}
    shown = []
    with tempfile.TemporaryDirectory() as folder:
        for run in runs:
            with environment_of(run):
                from slurmtune_trainer.stages.preview import preview  # the Hub's client reads env as it is imported

                found = preview(_job_spec(run, all_runs, arguments, folder), max(arguments.show, 0))
            results[run.metadata.name] = {
                "data": found.data.wire(),
                "plan": found.plan.wire(),
                "warnings": found.warnings,
            }
            if found.rows and arguments.output == "json":
                results[run.metadata.name]["rows"] = found.rows
            else:
                shown += [f"--- {run.metadata.name}, row {number}\n{row}" for number, row in enumerate(found.rows, 1)]
    print_result(results if len(runs) > 1 else results[run.metadata.name], arguments.output)
    for row in shown:
        print_text(row)
    return 0


def _job_spec(run: FineTuneRun, all_runs: list[FineTuneRun], arguments: argparse.Namespace, folder: str) -> JobSpec:
    spec = run.spec
    limits = read_limits(arguments.profile or arguments.file, spec.profile, required=bool(arguments.profile))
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
