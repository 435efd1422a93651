"""What `slurmtune status` and a sweep's page say of scores."""

import io

from rich.console import Console

from slurmtune_api.exits import Exit
from slurmtune_api.results import Progress, Scores
from slurmtune_cli.cluster import kubectl, sweep_page
from slurmtune_cli.cluster.views import view
from support.commands import slurmtune
from support.objects import a_run
from support.report_data import DATA, fullest
from support.scenario import FINGERPRINT, SCORES
from support.sweeps import Sweep


def lines(subject, width=120):
    console = Console(file=io.StringIO(), width=width)
    console.print(view(subject))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_status_shows_the_headline_the_warnings_and_every_score_with_its_verdict():
    run, scores = a_run(), fullest().scores
    run.status.set_scores(scores)
    run.status.data, run.status.answers_path = DATA, "/r/answers.jsonl"
    run.status.warnings = ["rows.csv: fields left out: [red], \x1b[2J."]
    shown = lines(run)
    for line in [
        "Headline answer 49% -> 71%",
        r"Warning rows.csv: fields left out: [red], \x1b[2J.",
        "Format xlam",
        "Answers /r/answers.jsonl",
        "answer 48.8% 71.2% better +22.5 points (+13.5 to +31.1)",
        "failed marks 0 6",
        "majority label 25.0%",
    ]:
        assert line in shown
    assert any(line.startswith("mmlu 68.0% 50.0% worse -18.0 points") for line in shown)
    assert shown[shown.index("On support") + 1].startswith("answer 36.7% 83.3% better")
    verdicts = [line for line in shown if {"better", "worse", "unclear"} & set(line.split())]
    assert len(verdicts) == sum(len(part.changes) for part in (scores, *scores.datasets.values()))


def test_a_status_of_the_first_release_gets_a_headline_and_no_verdict():
    run = a_run()
    run.status.scores = Scores(**SCORES)
    shown = lines(run)
    assert "Headline tokens 50% -> 80%" in shown
    assert shown[-3:] == ["Score Base Tuned", "accuracy 50.0% 80.0%", "loss 2.000 1.000"]


def test_status_says_where_the_scores_are_that_did_not_fit():
    run = a_run(evaluation={"graders": [{"name": "same", "type": "exact"}]})
    run.status.set_scores(Scores(**SCORES))
    assert lines(run)[-1] == "The report has the scores that are not here."


def test_a_prediction_counts_rows():
    run = a_run(task="predict")
    run.status.progress, run.status.predictions_path = Progress(step=3, total_steps=9), "/r/predictions.jsonl"
    shown = lines(run)
    assert [line.split()[0] for line in shown if line.endswith("3/9")] == ["Rows"]
    assert "Predictions /r/predictions.jsonl" in shown


def test_a_sweep_ranked_by_a_grader_shows_each_runs_headline():
    graders = [{"name": name, "type": "exact"} for name in ("answer", "brief")]
    sweep = Sweep([1e-4, 1e-3], {"evaluation": {"graders": graders}}, objective="brief").prepares()
    for scenario, share in zip(sweep.active, (0.5, 0.75), strict=True):
        marks = {"base": {"answer": 0.1, "brief": 0}, "tuned": {"answer": share, "brief": 1 - share / 2}}
        scores = SCORES | {side: SCORES[side] | {"graders": own} for side, own in marks.items()}
        scores["headlineMetric"] = "answer"
        scenario.finishes("evaluate", 3600).exits(Exit.DONE, next="done", fingerprint=FINGERPRINT, scores=scores)
    assert lines(sweep.look().subject)[-3:] == [
        "Run learningRate brief Headline State GPU hours",
        "sweep-lr-0.0001 0.0001 75.0% answer 10% -> 50% Succeeded 1.00",
        "sweep-lr-0.001 0.001 62.5% answer 10% -> 75% Succeeded 1.00",
    ]
    page = sweep_page.render(sweep.subject, [scenario.run for scenario in sweep.runs.values()])
    assert (page.count("answer 10% → 50%"), page.count("answer 10% → 75%")) == (1, 1)
    assert "Best run's answer</dt><dd><small>10% →</small> 50%" in page
    assert "brief by each parameter <small>higher is better" in page


def test_the_loss_chart_says_what_its_numbers_are():
    run, curve = a_run(), [2.5 - number / 10 for number in range(12)]
    run.status.progress = Progress(step=60, total_steps=90, curve=curve, holdout_curve=[[30, 1.5], [60, 1.75]])
    top, _, _, bottom, axis, held_out = lines(run)[4:10]
    assert top.startswith("Train loss max 2.5 ██") and bottom.startswith("min 1.4 ██")
    assert (axis, held_out) == ("step 1 step 60", "Held-out loss 1.75 at step 60, up from 1.5 at step 30")


def test_a_pipe_gets_a_long_path_whole(monkeypatch):
    run = a_run()
    run.status.adapter_path = run.status.message = "/shared/my runs" * 30
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(kubectl.Kubectl, "find", lambda *_: run)
    assert slurmtune("status", "run").out.count(run.status.adapter_path) == 2
