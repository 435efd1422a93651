"""How every stage ends: it says what is left, and if nothing is, writes the report and the model cards first."""

import logging
from pathlib import Path

from slurmtune_trainer.core.records import Attempt, LossHistory, Prepared, load
from slurmtune_trainer.reporting.card import render_card
from slurmtune_trainer.reporting.report import render_report
from slurmtune_trainer.reporting.report_data import ReportData
from slurmtune_trainer.stages.job import Job

log = logging.getLogger(__name__)


def conclude(job: Job, prepared: Prepared) -> None:
    workspace = job.workspace
    if workspace.survey(prepared).next == "done":
        job.reporter.set_activity("writing the report")
        write_cards(job, prepared)
        workspace.write(workspace.report_file, render_report(_report_data(job, prepared)))
    report = workspace.survey(prepared)
    if report.next == "done" and (breaches := job.spec.evaluation.breaches(report.scores)):
        log.error("The gate failed: %s", "; ".join(breaches))
        report.reason = "GateFailed"  # for a rendered script. The operator judges the scores itself
    job.reporter.report(report)


def write_cards(job: Job, prepared: Prepared) -> None:
    workspace, run = job.workspace, _report_data(job, prepared)
    for kind in workspace.intact_weights():
        workspace.write(workspace.results / kind / "README.md", render_card(run, kind))


def _report_data(job: Job, prepared: Prepared) -> ReportData:
    workspace, scored = job.workspace, job.workspace.scored()
    ledger = (load(Attempt, path) for path in Path(job.spec.directory, "jobs").glob("[!.]*.json"))
    attempts = [attempt for attempt in ledger if attempt and attempt.fingerprint == prepared.fingerprint]
    return ReportData(
        name=Path(job.spec.directory).name,
        fingerprint=prepared.fingerprint,
        recipe=prepared.recipe,
        base_model=str(prepared.recipe.model.source),
        data=prepared.sizes.summary,
        trained=load(LossHistory, workspace.training_file),
        scores=workspace.scores(),
        answers=list(zip(scored[0].answers, scored[1].answers, strict=True)) if scored else [],
        gate=job.spec.evaluation.gate,
        attempts=sorted(attempts, key=lambda attempt: attempt.started),
    )
