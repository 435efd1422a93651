"""The third stage: store both models' answers, grade and compare them, merge and push.

A job that holds GPUs leaves graders, the merge and the push to one that holds none.
Only what needs torch imports it.
"""

import logging
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.metrics.assessment import Evidence, assess, outputs_of
from slurmtune_trainer.metrics.graders import grading
from slurmtune_trainer.metrics.questions import samples_of
from slurmtune_trainer.metrics.records import EvalSet, ModelScores
from slurmtune_trainer.metrics.rewards import edit_warnings
from slurmtune_trainer.reporting.push import push
from slurmtune_trainer.runtime.result_files import SIDES, Side
from slurmtune_trainer.stages.finish import conclude, write_cards
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.tasks.base import task_for

log = logging.getLogger(__name__)


def evaluate(job: Job) -> None:
    workspace = job.workspace
    prepared, eval_set = workspace.load_prepared(), workspace.eval_set()
    if not (eval_set and workspace.is_trained(prepared)):
        raise StageError(Exit.FILES_MISSING, "The result has gone since prepare.")
    must_score = bool(eval_set.rows and not workspace.scored())
    if must_score and workspace.needs_the_models(eval_set):
        _answer(job, prepared, eval_set)
    if must_score and not (job.spec.evaluation.graders and job.spec.gpus):
        _assess(job, prepared, eval_set)
    if not job.spec.gpus:
        _publish(job, prepared)
    conclude(job, prepared)


def _publish(job: Job, prepared: Prepared) -> None:
    workspace = job.workspace
    if workspace.must_merge(prepared):
        _merge(job, prepared)
    if (target := job.spec.output.hub) and (folder := workspace.to_push(prepared)):
        job.reporter.set_activity(f"pushing to {target.repo}")
        write_cards(job, prepared)
        push(folder, target, f"slurmtune {prepared.fingerprint}", job.reporter.heartbeat)
        workspace.write(workspace.pushed_file, str(folder))


def _answer(job: Job, prepared: Prepared, eval_set: EvalSet) -> None:
    if not eval_set.is_intact(job.workspace.cache):
        raise StageError(Exit.FILES_MISSING, "The rows to score on have gone since prepare.")
    if job.spec.hardware.memory_bytes and not job.spec.gpus:  # this job was meant only to grade, merge or push
        raise StageError(Exit.FILES_MISSING, "The stored answers have gone since they were generated.")
    from slurmtune_trainer.stages.answer import answer

    answer(job, prepared, eval_set)


def _assess(job: Job, prepared: Prepared, eval_set: EvalSet) -> None:
    both = job.workspace.model_scores(eval_set.key)
    assert both
    base, tuned = (_evidence(job, eval_set, side, scored) for side, scored in zip(SIDES, both, strict=True))
    teacher = None
    if prepared.teacher and (scored := job.workspace.teachers_scores(eval_set)):
        # Only the student's own base has answered the same everyday prompts.
        comparable = scored if prepared.teacher.is_base else scored.model_copy(update={"chat": []})
        teacher = _evidence(job, eval_set, "teacher", comparable)
    assessment = assess(base, tuned, job.spec.evaluation.dataset_names, teacher)
    assessment.warnings[:0] = edit_warnings(task_for(prepared.recipe).rewards, prepared.rewards_digest)
    job.workspace.store(job.workspace.assessment_file(eval_set), assessment)
    scores = assessment.scores
    log.info("Base: %s\nTuned: %s", scores.base.wire(), scores.tuned.wire())
    for warning in assessment.warnings:
        log.info("Warning: %s", warning)
    with job.trackers(prepared) as trackers:
        for prefix, part in {
            "scores": scores,
            **{f"scores/{name}": one for name, one in scores.datasets.items()},
        }.items():
            for side, metrics in zip(SIDES, (part.base, part.tuned), strict=True):
                values = {f"{prefix}/{side}/{metric}": value for metric, value in metrics.measured().items()}
                trackers.log(prepared.last_step, values)


def _evidence(job: Job, eval_set: EvalSet, side: Side, scored: ModelScores) -> Evidence:
    spec, samples, marks = job.spec, samples_of(scored.answers, eval_set.asked), {}
    for grader in spec.evaluation.graders:
        job.reporter.set_activity(f"grading the {side} model's answers by {grader.name}")
        heartbeat = job.reporter.heartbeat
        marks[grader.name] = grading.grade(grader, samples, job.workspace.cache, heartbeat, spec.secret_variables)
    return Evidence(outputs_of(scored), marks, job.workspace.benchmark_results(eval_set, side))


def _merge(job: Job, prepared: Prepared) -> None:
    from slurmtune_trainer.modeling.export import complete
    from slurmtune_trainer.modeling.merge import write_merged

    job.reporter.set_activity("merging the adapter")
    base, adapter = Path(prepared.start.model), job.workspace.tuned_adapter(prepared)
    assert adapter
    with job.reporter.slow_io(2 * prepared.shape.size_bytes), job.workspace.atomic_write(job.workspace.model) as draft:
        write_merged(base, adapter, prepared.recipe, draft, in_16_bits=True)
        complete(draft, base, TokenizedData(Path(prepared.tokens_path)))
