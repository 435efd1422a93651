"""How every stage ends: it says what is left, and if nothing is, writes the report and the model cards first."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from slurmtune_api.base import Json
from slurmtune_trainer.core.files import discard
from slurmtune_trainer.core.records import Attempt, LossHistory, Prepared, load
from slurmtune_trainer.data.store import CONTENTS_FILE, SKIPPED_FILE, DataInfo
from slurmtune_trainer.reporting.card import render_card
from slurmtune_trainer.reporting.report import render_report
from slurmtune_trainer.reporting.report_data import ReportData
from slurmtune_trainer.runtime.result_files import SIDES
from slurmtune_trainer.runtime.workspace import Workspace, warnings_of
from slurmtune_trainer.stages.job import Job

log = logging.getLogger(__name__)


def conclude(job: Job, prepared: Prepared) -> None:
    workspace = job.workspace
    if workspace.survey(prepared).next == "done":
        job.reporter.set_activity("writing the report")
        write_cards(job, prepared)
        run = _report_data(job, prepared)
        _write_beside_the_report(workspace, run)
        workspace.write(workspace.report_file, render_report(run))
    report = workspace.survey(prepared)
    if report.next == "done" and (breaches := job.spec.evaluation.breaches(report.scores)):
        log.error("The gate failed: %s", "; ".join(breaches))
        report.reason = "GateFailed"  # for a rendered script. The operator judges the scores itself
    job.reporter.report(report)


def write_cards(job: Job, prepared: Prepared) -> None:
    workspace, run = job.workspace, _report_data(job, prepared)
    for kind in workspace.intact_weights():
        workspace.write(workspace.results / kind / "README.md", render_card(run, kind, prepared.shape))


def _write_beside_the_report(workspace: Workspace, run: ReportData) -> None:
    if run.scores:
        workspace.store(workspace.all_scores_file, run.scores)
    else:
        discard(workspace.all_scores_file)
    if run.answers:
        workspace.write(workspace.answers_file, "".join(f"{json.dumps(line)}\n" for line in _answer_lines(run)))
    else:
        discard(workspace.answers_file)


def _answer_lines(run: ReportData) -> Iterator[Json]:
    for index, both in enumerate(run.answers):
        line = run.asked[index].wire() if run.asked else {}
        unknown = set() if both[0].has_reference else {"reference", "right"}
        line |= both[0].model_dump(include={"dataset", "asked", "reference"} - unknown, exclude_none=True)
        for side, (name, answer) in enumerate(zip(SIDES, both, strict=True)):
            marks = {grader: marks[index][side] for grader, marks in run.marks.items()}
            line[name] = answer.model_dump(
                include={"answer", "right", "capped", "generated"} - unknown, exclude_none=True
            )
            line[name] |= {"marks": {grader: mark.value for grader, mark in marks.items()}} if marks else {}
            if errors := {grader: mark.error for grader, mark in marks.items() if mark.error}:
                line[name]["errors"] = errors
        if run.teachers_answers:
            line["teacher"] = run.teachers_answers[index].model_dump(include={"answer", "capped"})
        yield line


def _report_data(job: Job, prepared: Prepared) -> ReportData:
    workspace = job.workspace
    eval_set, scored = workspace.eval_set(), workspace.scored()
    assessment, tokens = scored.assessment if scored else None, Path(prepared.tokens_path)
    teachers = workspace.teachers_scores(eval_set) if eval_set else None
    ledger = (load(Attempt, path) for path in Path(job.spec.directory, "jobs").glob("[!.]*.json"))
    own = [prepared.fingerprint, *([prepared.finished.whole] if prepared.finished else [])]
    attempts = [attempt for attempt in ledger if attempt and attempt.fingerprint in own]
    return ReportData(
        name=Path(job.spec.directory).name,
        fingerprint=prepared.fingerprint,
        recipe=prepared.recipe,
        base_model=str(prepared.recipe.model.source),
        data=prepared.sizes.summary,
        trained=load(LossHistory, workspace.training_file),
        scores=assessment.scores if assessment else None,
        answers=list(zip(scored.base.answers, scored.tuned.answers, strict=True)) if scored else [],
        teacher=assessment.teacher if assessment else {},
        teachers_answers=teachers.answers if teachers and scored else [],
        gate=job.spec.evaluation.gate,
        attempts=sorted(attempts, key=lambda attempt: attempt.started),
        asked=eval_set.asked if eval_set else [],
        graders=job.spec.evaluation.graders,
        marks=assessment.marks if assessment else {},
        smallest_gains=assessment.smallest_gains if assessment else {},
        benchmarks=workspace.benchmark_results(eval_set, "tuned") if eval_set else {},
        warnings=warnings_of(prepared, eval_set, assessment),
        eval_datasets=job.spec.evaluation.datasets or prepared.recipe.data.validation,
        planned_steps=prepared.total_steps,
        was_finished=bool(prepared.finished),
        has_skipped_file=(workspace.results / SKIPPED_FILE).exists(),
        contents=load(DataInfo, tokens / CONTENTS_FILE),
    )
