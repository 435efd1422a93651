"""Say whether a run or a sweep will work and what it needs, without downloading weights or using a GPU."""

import argparse
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from slurmtune_api.job_spec import Hardware, JobSpec
from slurmtune_api.meta import Metadata
from slurmtune_api.recipe import Recipe, Teacher
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_api.units import size_bytes
from slurmtune_cli.manifest import (
    ManifestError,
    ProfileLimits,
    points_of,
    read_limits,
    read_parents,
    read_runs,
    read_sweeps,
    select_runs,
)
from slurmtune_cli.output import print_result, print_text
from slurmtune_operator.sweep.grid import caveats
from slurmtune_trainer.core.errors import InputError

if TYPE_CHECKING:
    from slurmtune_trainer.stages.preview import Preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a manifest; relative paths in it start from its folder")
    parser.add_argument("--profile", type=Path, help="a SlurmProfile, for GPUs and quota (a login node's, or FILE's)")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N rows, with trained text in ⟦ ⟧")
    parser.add_argument("--name", help="only this run or sweep of the file")


def execute(arguments: argparse.Namespace) -> int:
    def limits_of(run: FineTuneRun) -> ProfileLimits:
        return read_limits(arguments.profile or arguments.file, run.spec.profile, required=bool(arguments.profile))

    def described(name: str, found: "Preview") -> dict[str, Any]:
        result = {"data": found.data.wire(), "plan": found.plan.wire(), "warnings": found.warnings}
        if arguments.output != "json":
            rows[name] = found.rows
        return result | ({"rows": found.rows} if found.rows and arguments.output == "json" else {})

    results: dict[str, dict[str, Any]] = {}
    rows: dict[str, list[str]] = {}
    for sweep in (sweeps := read_sweeps(arguments.file, arguments.name)):
        whole = plan_sweep(sweep, limits_of, read_parents(arguments.file), arguments.show)
        each = {name: {"values": whole.values[name]} | described(name, found) for name, found in whole.runs.items()}
        totals = {"estimatedGpuHours": whole.estimated_gpu_hours, "warnings": whole.warnings}
        results[sweep.metadata.name] = {"runs": each} | totals
    if not sweeps:
        for run in select_runs(runs := read_runs(arguments.file), arguments.name):
            found = plan_run(run, limits_of(run), runs, arguments.show)
            results[run.metadata.name] = described(run.metadata.name, found)
    print_result(results if len(results) > 1 else next(iter(results.values())), arguments.output)
    shown: list[list[str]] = []
    for name, own in rows.items():
        if not (sweeps and own in shown):  # most of a sweep's runs see the same rows
            shown.append(own)
            for number, row in enumerate(own, 1):
                print_text(f"--- {name}, row {number}\n{row}")
    return 0


def plan_run(
    run: FineTuneRun, limits: ProfileLimits | None = None, others: Sequence[FineTuneRun] = (), show: int = 0
) -> "Preview":
    """Raises InputError if the run cannot work. Its parent and teacher (fromRun) are looked for in `others`."""
    with tempfile.TemporaryDirectory() as folder:
        return _preview(run, limits or ProfileLimits(), others, show, folder)


class SweepPlan(NamedTuple):
    runs: dict[str, "Preview"]
    values: dict[str, dict[str, Any]]
    """Each run's value for each parameter."""
    estimated_gpu_hours: float
    warnings: list[str]


def plan_sweep(
    sweep: FineTuneSweep,
    limits_of: Callable[[FineTuneRun], ProfileLimits] = lambda _: ProfileLimits(),
    others: Sequence[FineTuneRun] = (),
    show: int = 0,
) -> SweepPlan:
    """Raises InputError, with its name, at the first run that cannot work."""
    points, runs = points_of(sweep), {}
    with tempfile.TemporaryDirectory() as folder:  # one for all, so that rows are tokenized once
        for point in points:
            run = FineTuneRun(metadata=Metadata(name=point.name), spec=point.spec)
            try:
                runs[point.name] = _preview(run, limits_of(run), others, show, folder)
            except InputError as error:
                raise InputError(str(error.reason), f"{point.name}: {error}") from error
    hours = round(sum(found.plan.estimated_gpu_hours for found in runs.values()), 6)
    warnings = list(caveats(sweep.spec))
    if hours > (budget := sweep.spec.budget.gpu_hours or math.inf):
        warnings.append(
            f"Training all runs to the end takes about {hours:.3g} GPU hours, and the budget is {budget:g}."
        )
    return SweepPlan(runs, {point.name: point.values for point in points}, hours, warnings)


def _preview(
    run: FineTuneRun, limits: ProfileLimits, others: Sequence[FineTuneRun], show: int, folder: str
) -> "Preview":
    from slurmtune_cli.local import environment_of

    with environment_of(run):
        from slurmtune_trainer.stages.preview import preview  # the Hub's client reads env as it is imported

        return preview(_job_spec(run, others, limits, folder), max(show, 0), stand_ins=bool(run.spec.earlier_runs))


def _job_spec(run: FineTuneRun, all_runs: Sequence[FineTuneRun], limits: ProfileLimits, folder: str) -> JobSpec:
    spec, by_name = run.spec, {other.metadata.name: other for other in all_runs}
    quota = limits.storage and limits.storage.quota
    return JobSpec(
        job="plan",
        stage="prepare",
        recipe=_without_teacher_run(_without_parent(run, by_name), by_name),
        evaluation=spec.scoring,
        output=spec.output,
        checkpoint=spec.checkpoint,
        directory=folder,
        scratch=folder,
        cache=folder,
        quota_bytes=size_bytes(quota) if quota else None,
        hardware=Hardware.of(spec, limits.gpus),
    )


def _without_teacher_run(recipe: Recipe, by_name: dict[str, FineTuneRun]) -> Recipe:
    if not (name := recipe.teacher_run):
        return recipe
    if name not in by_name:
        raise ManifestError(f"to plan with the teacher {name}, put that run in the same file, or name its model")
    model = _without_parent(by_name[name], by_name).model
    teacher = Teacher(source=model.source, revision=model.revision, adapter=model.adapter)
    return recipe.model_copy(update={"distill": recipe.distill.model_copy(update={"teacher": teacher})})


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
