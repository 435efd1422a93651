"""Finished runs for the report and the model card. Their answers are model-written, and are scored by the real code."""

import json
import math
import random
from dataclasses import replace

from slurmtune_api.evaluation import GateRule
from slurmtune_api.graders import Grader
from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_api.results import DataSummary, Scores
from slurmtune_trainer.core.records import Attempt, LossHistory
from slurmtune_trainer.data.store import DataInfo
from slurmtune_trainer.metrics.assessment import Evidence, assess
from slurmtune_trainer.metrics.benchmarks.result import BenchmarkResult
from slurmtune_trainer.metrics.graders.marks import Mark
from slurmtune_trainer.metrics.records import Answer, RowTotals, ScoredRow, SourceRow
from slurmtune_trainer.metrics.registry import ModelOutputs
from slurmtune_trainer.reporting.report_data import ReportData

DATA = DataSummary(
    rows=60000,
    train_rows=58812,
    holdout_rows=1000,
    skipped_rows=188,
    tokens=31204411,
    supervised_tokens=3310540,
    formats=["xlam"],
)
TICKETS = ["billing", "shipping", "returns"]


def recipe(**changes):
    sources = {"model": {"source": "Qwen/Qwen3-8B"}, "datasets": [{"source": "Salesforce/xlam-function-calling-60k"}]}
    return Recipe.model_validate(sources | changes)


def trained(steps):
    noise = random.Random(0)
    trend = [0.15 + 1.3 * math.exp(-12 * step / steps) for step in range(steps + 1)]
    holdout = {step: trend[step] + 0.04 for step in range(0, steps + 1, max(1, steps // 10))}
    return LossHistory(losses=[loss * noise.lognormvariate(0, 0.15) for loss in trend[1:]], holdout_losses=holdout)


def answers(reference, base, tuned, asked="Where does this ticket go?", **fields):
    shared = {"prompt": f"<|user|>\n{asked}\n<|assistant|>\n", "asked": asked, "reference": reference, "capped": False}
    return tuple(Answer(**shared | fields, answer=text, right=text == reference) for text in (base, tuned))


def outcomes(fixed=0, broken=0, wrong=0, right=0):
    """Whether the base and the tuned model are right, for each prompt."""
    return [(False, True)] * fixed + [(True, False)] * broken + [(False, False)] * wrong + [(True, True)] * right


def label_answers(labels=TICKETS, dataset=None, **counts):
    """A wrong answer is the next label."""
    found = []
    for index, rights in enumerate(outcomes(**counts)):
        reference, following = labels[index % len(labels)], labels[(index + 1) % len(labels)]
        given = [reference if right else following for right in rights]
        found.append(answers(reference, *given, asked=f"Where does ticket {index} go?", dataset=dataset))
    return found


def call_answers(**counts):
    found = []
    for days, rights in enumerate(outcomes(**counts), start=2):
        calls = [{"name": "get_forecast", "arguments": {"city": "Oslo", "days": days}}]
        given = [json.dumps(calls) if right else "I cannot look up the weather in Oslo." for right in rights]
        pair = answers(json.dumps(calls), *given, f"Oslo's weather for {days} days?", reference_calls=calls)
        for answer in pair:
            answer.call_verdicts = {"validCalls": answer.right, "exactCalls": answer.right}
        found.append(pair)
    return found


def long_answers(count=12):
    text = "The parcel {} left our warehouse on Monday, and the carrier has it on the van for delivery today. " * 3
    return [answers(text.format(n, n, n), "I cannot track parcels.", f"Parcel {n} comes today.") for n in range(count)]


def scored(pairs, marks=None, benchmarks=None, **changes):
    """The run whose models gave these answers. `marks` and `benchmarks` have, by name, a pair for each question.

    In place of a mark, a text is the cause for which the grader failed.
    """
    noise, marks, sides = random.Random(0), marks or {}, []
    for side in (0, 1):
        given = [pair[side] for pair in pairs]
        rows = [ScoredRow(dataset=one.dataset, answer=_totals(noise, 0.3 if side else 1.5)) for one in given]
        graded = {name: [_mark(both[side]) for both in own] for name, own in marks.items()}
        results = {task: _benchmark([both[side] for both in own]) for task, own in (benchmarks or {}).items()}
        sides.append(Evidence(ModelOutputs(rows, given, [_totals(noise, 0.6) for _ in range(16)]), graded, results))
    names = list(dict.fromkeys(base.dataset for base, _ in pairs if base.dataset))
    assessment = assess(*sides, names)
    found = {
        "scores": assessment.scores,
        "answers": pairs,
        "asked": [SourceRow(location=f"/data/test.jsonl, line {line + 1}") for line in range(len(pairs))],
        "graders": [Grader(name=name, type="python", source="/secret/grader.py") for name in marks],
        "marks": assessment.marks,
        "smallest_gains": assessment.smallest_gains,
        "benchmarks": sides[1].benchmarks,
        "warnings": assessment.warnings,
        "eval_datasets": [Dataset(name=name, source=f"/secret/{name}.jsonl") for name in names],
    }
    return replace(_unscored(), **found | changes)


def _totals(noise, loss):
    return RowTotals(20 * loss * noise.uniform(0.8, 1.2), round(20 * math.exp(-loss / 3)) - noise.randrange(3), 20)


def _mark(mark):
    return Mark(error=mark) if isinstance(mark, str) else Mark(value=mark)


def _benchmark(rights):
    by_question = {f"task/{number}": float(right) for number, right in enumerate(rights)}
    return BenchmarkResult(metric="acc_norm", value=sum(rights) / len(rights), by_question=by_question)


def contents(**changes):
    sizes = {"summary": DATA, "longest": 900, "longest_answer": 90, "read": 60000, "holdout": [], "largest_token": 9}
    usual = {"digest": "d", "skipped": {}, "first_skipped": {}, "call_syntax": "json", "stop_token": "</s>"}
    return DataInfo(**sizes | usual | changes, stop_token_id=2)


def fullest():
    """With as many graders, named data sets and benchmarks as the schema allows, and a name as long as it allows."""
    names = ["support", "banking", "travel", "a" * 40]
    labels = [TICKETS, [f"card_payment_problem_{number}" for number in range(20)], TICKETS, TICKETS]
    counts = [{"fixed": 30, "broken": 2}] * 3 + [{"fixed": 1, "broken": 31}]
    pairs = [
        pair
        for name, own, changed in zip(names, labels, counts, strict=True)
        for pair in label_answers(own, name, wrong=8, right=20, **changed)
    ]
    noise = random.Random(0)
    marks = {"answer": [(float(base.right), float(tuned.right)) for base, tuned in pairs]}
    marks |= {name: [(noise.random(), noise.random()) for _ in pairs] for name in [*"bcdef", "g" * 40]}
    marks["judge"] = [(0.5, "the judge did not answer in time" if index % 40 == 0 else 0.75) for index in range(240)]
    benchmarks = {task: outcomes(fixed=4, broken=6, wrong=40, right=50) for task in ("arc_easy", "gsm8k", "h" * 40)}
    benchmarks["mmlu"] = outcomes(fixed=2, broken=20, wrong=30, right=48)
    gate = [GateRule(metric="answer", dataset="support", better=True), GateRule(metric="mmlu", worse_by_at_most=0.02)]
    return scored(pairs, marks, benchmarks, gate=gate)


def as_first_released(run):
    """With only what 0.1.0 stored."""
    known = {"loss", "accuracy", "valid_calls", "exact_calls", "chat_loss", "capped_answers", "intervals"}
    scores = run.scores.model_dump(include={"base": known, "tuned": known, "rows": True, "prompts": True})
    fields = {"prompt", "asked", "reference", "answer", "right", "capped"}
    pairs = [tuple(Answer(**one.model_dump(include=fields)) for one in pair) for pair in run.answers]
    return replace(run, scores=Scores(**scores), answers=pairs, asked=[], smallest_gains={})


def report_data(**changes):
    gate = [GateRule(metric="validCalls", min=0.75), GateRule(metric="chatLoss", worse_by_at_most=0.1)]
    return scored(call_answers(fixed=14, broken=1, wrong=3, right=2), **{"gate": gate} | changes)


def _unscored():
    return ReportData(
        name="qwen3-tools",
        fingerprint="3f9a1c0d5e7b2a64",
        recipe=recipe(training={"epochs": 3}),
        base_model="Qwen/Qwen3-8B",
        data=DATA,
        trained=trained(5514),
        scores=None,
        answers=[],
        gate=[],
        attempts=[
            Attempt(stage="prepare", started=1.79e9, seconds=240, gpus=0, price_per_hour=2.5, exit_code=0),
            Attempt(stage="train", started=1.79e9 + 600, seconds=5400, gpus=8, price_per_hour=2.5, exit_code=76),
            Attempt(stage="train", started=1.79e9 + 7000, seconds=3600, gpus=8, price_per_hour=2.5, exit_code=0),
            Attempt(stage="evaluate", started=1.79e9 + 11000, seconds=1800, gpus=1, price_per_hour=2.5),
        ],
    )
