"""How scores and warnings reach a run's status, and a sweep."""

import pytest

from slurmtune_api.exits import Exit
from slurmtune_api.results import Scores
from slurmtune_api.score_table import ScoreTable
from slurmtune_operator.sweep.grid import points
from support.objects import a_sweep
from support.scenario import FINGERPRINT, SCORES, succeeded, training
from support.sweeps import Sweep

GRADED = {"graders": [{"name": "answer", "type": "number"}], "gate": [{"metric": "answer", "better": True}]}


def ends_with(scenario, verdict, evaluation=None):
    sides = {side: SCORES[side] | {"graders": {"answer": mark}} for side, mark in (("base", 0.43), ("tuned", 0.87))}
    changes = {"answer": {"difference": 0.44, "verdict": verdict}}
    scores = Scores(**SCORES | sides, changes=changes, samples={"answer": 20}, headline_metric="answer")
    table = next(ScoreTable.ever_smaller(scores, evaluation or scenario.run.spec.evaluation))
    return scenario.exits(Exit.DONE, next="done", fingerprint=FINGERPRINT, table=table, warnings=["Mind this."])


def grading():
    return training(evaluation=GRADED).finishes("evaluate", 3600).finishes("evaluate", 60, scoring_gpus=0)


def test_a_job_with_no_gpu_grades_and_the_first_grader_leads():
    scenario = grading()
    assert [(job.stage, job.gpus) for job in scenario.status.jobs[-2:]] == [("evaluate", 1), ("evaluate", 0)]
    status = ends_with(scenario, "better").status
    assert (status.state, status.headline, status.warnings) == ("Succeeded", "answer 43% -> 87%", ["Mind this."])
    assert (status.accuracy, status.display.accuracy) == (0.8, "80.0%")
    assert status.message == "The grader answer went from 43.0% to 87.0% on 20 prompts. That is better."
    assert ends_with(grading(), "unclear").headline == ("Failed", "GateFailed")


def test_a_job_with_no_gpu_cannot_hand_over_again():
    assert grading().finishes("evaluate", scoring_gpus=0).status.jobs[3].outcome != "Completed"


def test_scores_are_not_read_under_the_names_of_an_edit():
    scenario = grading()
    before = scenario.run.spec.evaluation
    scenario.edit(evaluation={"graders": [{"name": "other", "type": "exact"}]})
    assert (ends_with(scenario, "better", before).status.scores, scenario.job.stage) == (None, "prepare")


def test_a_run_that_ended_with_no_headline_gets_one_and_no_job():
    scenario = succeeded()
    scenario.status.headline = None
    assert (scenario.look().status.headline, scenario.action) == ("tokens 50% -> 80%", None)


def test_a_sweeps_objective_is_required_of_its_runs_even_beside_a_full_gate():
    for rules in (1, 16):
        evaluation = GRADED | {"gate": [{"metric": "loss", "max": 9}] * rules}
        (point, *_) = points(a_sweep(objective="answer", template={"evaluation": evaluation}))
        assert (None, "answer") in point.spec.evaluation.required_scores


REWARDS = [{"name": "form", "type": "regex", "pattern": "a"}, {"name": "answer", "type": "number", "weight": 3}]
RFT = {"task": "rft", "rft": {"rewards": REWARDS}}


def rewarded(scenario, form, answer):
    sides = {"base": {"graders": {"form": 0.5, "answer": 0.1}}, "tuned": {"graders": {"form": form, "answer": answer}}}
    scores = Scores(**sides, rows=20, prompts=20, samples={"form": 20, "answer": 20}, headline_metric="form")
    *_, smallest = ScoreTable.ever_smaller(scores, scenario.job_spec.evaluation)
    return scenario.finishes("evaluate", 60).exits(Exit.DONE, next="done", fingerprint=FINGERPRINT, table=smallest)


def test_rewards_are_scored_first_and_rows_with_only_prompts_have_no_accuracy():
    scenario = training(**RFT, evaluation={"graders": [{"name": "own", "type": "exact"}], "gate": GRADED["gate"]})
    assert [grader.name for grader in scenario.job_spec.evaluation.graders] == ["form", "answer", "own"]
    status = rewarded(scenario, 0.9, 0.2).status
    assert (status.reason, status.headline) == ("GateFailed", "form 50% -> 90%")
    assert "accuracy" not in status.wire() | status.display.wire() | status.scores.tuned.wire()


def test_a_sweep_with_no_objective_ranks_by_the_weighted_rewards():
    sweep = Sweep([1e-4, 1e-3], RFT).prepares()
    rewarded(sweep[0], 1, 0.2), rewarded(sweep[1], 0.6, 0.6)
    assert [place.objective for place in sweep.look().status.leaderboard] == [0.6, 0.4]
    assert sweep.status.message.endswith("with rft.rewards 60.0%.")
    (by_loss, *_) = points(a_sweep(objective="loss", template=RFT))
    assert by_loss.spec.evaluation.required_scores == [(None, "loss")]


@pytest.mark.parametrize(
    ("evaluation", "said"),
    [
        ({"graders": [{"name": "form", "type": "exact"}]}, "a name of its own"),
        ({"benchmarks": [{"task": "answer"}]}, "a name of its own"),
        ({"graders": [{"name": name, "type": "exact"} for name in "abcdefg"]}, "at most 8 together"),
        ({"gate": [{"metric": "other", "min": 0}]}, "a gate's metric must be"),
        ({"objective": "other"}, "evaluation.objective must be"),
    ],
)
def test_rewards_and_graders_share_their_names_and_their_number(evaluation, said):
    with pytest.raises(ValueError, match=said):
        a_sweep(template=RFT | {"evaluation": evaluation})
