"""What a run is scored by, with no setting and with graders, and what has to be done again after an edit."""

import json
import shutil

import pytest

from slurmtune_api.headline import headline
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.metrics import evaluator
from slurmtune_trainer.metrics.assessment import Evidence, assess
from slurmtune_trainer.metrics.records import Answer, RowTotals, ScoredRow
from slurmtune_trainer.metrics.registry import ModelOutputs
from support.benchmark_tasks import CHOICE, write_task
from support.stages import Stages
from support.tiny import alpaca_rows, write_jsonl

LABELS = {"pay": "a", "box": "b", "key": "c"}
ON_A_GPU = {"gpus": 1, "hardware": {"emulated": True}}
LONG = (
    "A reference that goes on for long enough, and then longer still, can be put in many ways, all of them right. " * 2
)


def tickets(count, start=0):
    words = [*LABELS, "pay"]
    rows = [(number, words[number % 4]) for number in range(start, start + count)]
    return [{"prompt": f"{number} {word}", "completion": LABELS[word], "id": number} for number, word in rows]


def compared(references, base, tuned):
    def evidence(texts):
        answers = [
            Answer(prompt="", asked="", reference=reference, answer=text, right=False, capped=False)
            for reference, text in zip(references, texts, strict=True)
        ]
        return Evidence(ModelOutputs([ScoredRow(answer=RowTotals(1, 4, 5))] * len(answers), answers, []))

    return assess(evidence(base), evidence(tuned), [])


@pytest.mark.parametrize(
    ("references", "metrics", "expected"),
    [
        (["yes", "no"] * 5, {"exactMatch", "macroF1"}, "exact 0% -> 100%"),
        ([f'{{"n": {number}}}' for number in range(10)], {"exactMatch", "validJson", "jsonFields"}, "exact 0% -> 100%"),
        ([f"Town {number}" for number in range(10)], {"exactMatch"}, "exact 0% -> 100%"),
        ([f"{number} {LONG}" for number in range(10)], {"exactMatch"}, "tokens 80% -> 80%"),
    ],
    ids=["labels", "json", "short", "long"],
)
def test_the_references_choose_the_metrics_and_the_headline(references, metrics, expected):
    found = compared(references, ["?"] * 10, [f" {text}\n" for text in references])
    assert (found.scores.changes.keys(), headline(found.scores)) == (metrics | {"loss", "accuracy"}, expected)
    assert (found.scores.changes["exactMatch"].verdict, found.warnings) == ("better", [])


def test_one_answer_to_everything_is_warned_of_and_scores_the_majority():
    found = compared(["billing"] * 13 + ["bug"] * 9 + ["login"] * 8, ["?"] * 30, ["billing"] * 30)
    assert found.scores.tuned.exact_match == found.scores.majority == pytest.approx(13 / 30, abs=1e-4)
    assert "the same answer to 30 of 30 prompts" in found.warnings[0] and "billing" not in found.warnings[0]


@pytest.fixture(scope="module")
def stages(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("tickets")
    rows, training = write_jsonl(root / "tickets.jsonl", tickets(60)), {"maxSteps": 40, "learningRate": 1e-2}
    stages = Stages(root, model, rows, method="full", data={"holdoutRows": 20}, training=training)
    stages.train()
    return stages


def answer_lines(stages):
    return [json.loads(line) for line in stages.workspace.answers_file.read_text().splitlines()]


@pytest.mark.slow
def test_a_classifier_equals_a_recount_and_fails_the_gate_against_forgetting(stages):
    gate = [{"metric": "exactMatch", "better": True}, {"metric": "chatLoss", "worseByAtMost": 0.1}]
    report = stages.finish(evaluation={"gate": gate})
    scores, lines = report.scores, answer_lines(stages)
    assert scores.tuned.exact_match == sum(line["tuned"]["answer"] == line["reference"] for line in lines) / 20 > 0.3
    assert all(
        line["row"]["completion"] == line["reference"] and line["row"]["id"] + 1 == int(line["location"].split()[-1])
        for line in lines
    )
    assert (scores.changes["exactMatch"].verdict, scores.changes["chatLoss"].verdict) == ("better", "worse")
    assert (report.reason, scores.samples["chatLoss"]) == ("GateFailed", len(evaluator.CHAT_PROMPTS))
    assert json.loads(stages.workspace.all_scores_file.read_text()) == scores.wire()


@pytest.mark.slow
def test_graders_run_with_no_gpu_and_an_edit_to_one_needs_no_model(stages, monkeypatch):
    def by_id(rule):
        source = f"def grade(sample, item):\n    return {rule}\n"
        return {"prompts": 10, "graders": [{"name": "mine", "type": "python", "source": source}]}

    assert stages.run("prepare", evaluation=by_id("1")).scoring_gpus == 1
    answered = stages.run("evaluate", evaluation=by_id("1"), **ON_A_GPU)
    assert (answered.next, answered.scoring_gpus, answered.scores) == ("evaluate", 0, None)
    monkeypatch.delattr(evaluator.Evaluator, "score")
    assert headline(stages.run("evaluate", evaluation=by_id("1")).scores) == "mine 100% -> 100%"

    assert stages.run("prepare", evaluation=by_id("item['id'] % 2")).scoring_gpus == 0
    scores = stages.run("evaluate", evaluation=by_id("item['id'] % 2")).scores
    assert 0 < scores.tuned.graders["mine"] == sum(line["row"]["id"] % 2 for line in answer_lines(stages)) / 10 < 1


@pytest.mark.slow
def test_marks_that_failed_are_counted_break_the_gate_and_are_tried_again(stages, tmp_path):
    is_up = f"not __import__('os').path.exists('{tmp_path}/down')"
    source = f"def grade(sample, item):\n    assert item['id'] % 2 or {is_up}\n    return 1\n"
    graders = [{"name": "flaky", "type": "python", "source": source}]
    evaluation = {"prompts": 10, "graders": graders, "gate": [{"metric": "flaky", "min": 0.9}]}
    stages.run("prepare", evaluation=evaluation)
    (tmp_path / "down").touch()
    report = stages.run("evaluate", evaluation=evaluation)
    failed = sum("errors" in line["tuned"] for line in answer_lines(stages))
    assert (report.scores.tuned.graders, report.scores.tuned.failed_marks) == ({"flaky": 1}, {"flaky": failed})
    assert report.reason == "GateFailed" and any(f"failed on {2 * failed} of 20" in text for text in report.warnings)
    (tmp_path / "down").unlink()
    assert stages.finish(evaluation=evaluation).reason is None


@pytest.mark.slow
def test_named_data_sets_are_scored_apart_and_shared_prompts_are_counted(stages, tmp_path):
    sums = [{"prompt": f"{number} + 1", "completion": f"It is {number + 1}"} for number in range(4)]
    files = {"support": tickets(12, start=100) + tickets(60), "math": sums}
    evaluation = {
        "datasets": [{"name": name, "source": str(write_jsonl(tmp_path / name, rows))} for name, rows in files.items()],
        "graders": [{"name": "answer", "type": "number"}],
        "prompts": 24,
    }
    report = stages.finish(evaluation=evaluation)
    scores, (support, math) = report.scores, report.scores.datasets.values()
    assert [(one.rows, one.prompts) for one in (scores, support, math)] == [(76, 28), (72, 24), (4, 4)]
    assert (support.headline_metric, math.headline_metric, math.majority) == ("exactMatch", "answer", None)
    assert support.tuned.macro_f1 and support.tuned.loss < scores.tuned.loss < math.tuned.loss
    assert any(text.startswith("40 of the 72 rows of the data set support share") for text in report.warnings)

    for rule in ({"metric": "answer", "dataset": "support"}, {"metric": "macroF1", "dataset": "math"}):
        with pytest.raises(InputError, match=f"{rule['metric']} needs .* of {rule['dataset']}"):
            stages.run("prepare", evaluation=evaluation | {"prompts": 25, "gate": [rule | {"min": 0}]})


@pytest.mark.slow
def test_a_benchmark_is_run_on_both_models_and_gated_and_no_answer_is_generated_again(stages, tmp_path, monkeypatch):
    task = write_task(tmp_path, marked_by="of_scores", **CHOICE)
    stages.finish(evaluation={"prompts": 10})
    monkeypatch.delattr(evaluator.Evaluator, "score")
    evaluation = {"prompts": 10, "benchmarks": [{"task": "trips", "source": str(task)}]}
    report = stages.finish(evaluation=evaluation | {"gate": [{"metric": "trips", "worseByAtMost": 0}]})
    base, tuned = (side.benchmarks["trips"] for side in (report.scores.base, report.scores.tuned))
    assert 0 < tuned < base and (report.reason, report.scores.samples["trips"]) == ("GateFailed", 8)
    assert "trips" in stages.workspace.report_file.read_text()


@pytest.mark.slow
def test_a_grader_that_raises_or_has_nothing_to_mark_fails_in_prepare(stages):
    raises = {"name": "bad", "type": "python", "source": "def grade(sample, item):\n    return item['typo']\n"}
    for evaluation in ({"graders": [raises]}, {"graders": [{"name": "fine", "type": "exact"}], "prompts": 0}):
        with pytest.raises(InputError) as refusal:
            stages.run("prepare", evaluation=evaluation)
        assert refusal.value.reason == "InvalidGrader"


@pytest.mark.slow
def test_scores_outlive_the_cache_and_every_skipped_row_is_listed(tmp_path, model):
    rows = write_jsonl(tmp_path / "rows.jsonl", [*alpaca_rows(30), {"instruction": "Say nothing", "output": ""}])
    stages = Stages(tmp_path, model, rows, {"evaluation": {"prompts": 2, "maxNewTokens": 2}}, task="evaluate")
    scores = stages.finish().scores
    shutil.rmtree(tmp_path / "cache")
    assert stages.run("prepare").scores == scores
    (skipped,) = map(json.loads, (stages.workspace.results / "skipped.jsonl").read_text().splitlines())
    assert skipped["location"].endswith("line 31") and "no assistant answer" in skipped["cause"]
