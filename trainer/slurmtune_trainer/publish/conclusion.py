"""How every stage ends: it says what is left, and if nothing is, writes the report and the model cards first."""

import logging
from pathlib import Path

from slurmtune_trainer.job import Job
from slurmtune_trainer.publish.card import render_card
from slurmtune_trainer.publish.report import render_report
from slurmtune_trainer.publish.story import Story
from slurmtune_trainer.records import Attempt, Prepared, Trained, load

log = logging.getLogger(__name__)


def conclude(job: Job, prepared: Prepared) -> None:
    workspace = job.workspace
    if workspace.survey(prepared).next == "done":
        job.busy("writing the report")
        write_cards(job, prepared)
        workspace.write(workspace.report_file, render_report(_story(job, prepared)))
    report = workspace.survey(prepared)
    if report.next == "done" and (breaches := job.order.evaluation.breaches(report.scores)):
        log.error("The gate failed: %s", "; ".join(breaches))
        report.reason = "GateFailed"  # for a rendered script. The operator judges the scores itself
    job.report(report)


def write_cards(job: Job, prepared: Prepared) -> None:
    workspace, story = job.workspace, _story(job, prepared)
    for kind in workspace.whole_weights():
        workspace.write(workspace.results / kind / "README.md", render_card(story, kind))


def _story(job: Job, prepared: Prepared) -> Story:
    workspace, scored = job.workspace, job.workspace.scored()
    ledger = (load(Attempt, path) for path in Path(job.order.directory, "jobs").glob("[!.]*.json"))
    attempts = [attempt for attempt in ledger if attempt and attempt.fingerprint == prepared.fingerprint]
    return Story(
        name=Path(job.order.directory).name,
        fingerprint=prepared.fingerprint,
        recipe=prepared.recipe,
        base_model=str(prepared.recipe.model.source),
        data=prepared.sizes.summary,
        trained=load(Trained, workspace.training_file),
        scores=workspace.scores(),
        answers=list(zip(scored[0].answers, scored[1].answers, strict=True)) if scored else [],
        gate=job.order.evaluation.gate,
        attempts=sorted(attempts, key=lambda attempt: attempt.started),
    )
