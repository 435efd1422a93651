"""Scores, the gate, and what a run hands over."""

import logging

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.results import Scores
from slurmtune_trainer.core.errors import InputError, StageError
from support.hub import Account, hub_handler, pointing_at
from support.stages import Stages, terminate
from support.tiny import FORECAST, alpaca_rows, pair_rows, write_jsonl, xlam_rows

pytestmark = pytest.mark.slow
QUICK = {"prompts": 0}


def test_every_metric_comes_with_its_sample_size_and_interval(tmp_path, model, xlam):
    no_call = [{"query": f"Hello {number}", "tools": [FORECAST], "answers": []} for number in range(2)]
    rows = xlam_rows(3) + no_call + alpaca_rows(9)[5:] + pair_rows(5)
    evaluation = {"datasets": [{"source": str(write_jsonl(tmp_path / "exam.jsonl", rows))}], "maxNewTokens": 3}
    scores = Stages(tmp_path, model, xlam, {"evaluation": evaluation}).finish().scores
    calls = {"validCalls": 3, "exactCalls": 3, "falseCalls": 2}
    assert (
        scores.samples
        == {"loss": 14, "accuracy": 14, "exactMatch": 11, "chatLoss": 16, "preferenceAccuracy": 5} | calls
    )
    for side in (scores.base, scores.tuned):
        assert side.intervals.keys() == scores.samples.keys() == scores.changes.keys()
        assert all(low <= side.value(metric) <= high and low < high for metric, (low, high) in side.intervals.items())
    assert 0 < scores.base.capped_answers <= scores.prompts == 14


def test_loss_and_preference_equal_those_of_plain_transformers(tmp_path, model):
    rows = pair_rows(12)
    stages = Stages(tmp_path, model, write_jsonl(tmp_path / "rows.jsonl", rows), task="evaluate")
    scores = stages.finish(evaluation=QUICK).scores.base
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    def loss_and_length(row, side):
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(f"{row[side]}<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return plain(torch.tensor([prompt + answer]), labels=labels).loss.item(), len(answer)

    chosen, rejected = ([loss_and_length(row, side) for row in rows] for side in ("chosen", "rejected"))
    assert scores.loss == pytest.approx(sum(mean * n for mean, n in chosen) / sum(n for _, n in chosen), abs=1e-3)
    assert scores.preference_accuracy == pytest.approx(
        sum(a < b for a, b in zip(chosen, rejected, strict=True)) / 12, abs=1e-3
    )


def test_base_scores_are_shared_by_runs_with_the_same_start_and_rows(tmp_path, model, alpaca, caplog):
    def hits_the_cache(**recipe):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            Stages(tmp_path, model, alpaca, **recipe).finish(evaluation=QUICK)
        return "scores are in the cache" in caplog.text

    recipes = [{}, {"lora": {"rank": 2}}, {"method": "full"}, {"method": "qlora"}, {"data": {"holdoutRows": 5}}]
    assert [hits_the_cache(**recipe) for recipe in recipes] == [False, True, True, False, False]


def test_changed_rows_to_score_on_give_new_scores_but_only_when_read_again(tmp_path, model, alpaca):
    eval_set = write_jsonl(tmp_path / "exam.jsonl", alpaca_rows(3))
    stages = Stages(tmp_path, model, alpaca, {"evaluation": QUICK | {"datasets": [{"source": str(eval_set)}]}})
    first = stages.finish()
    write_jsonl(eval_set, alpaca_rows(4))
    assert stages.run("prepare").scores == first.scores
    assert stages.run("prepare", fingerprint=None).next == "evaluate"
    assert (stages.run("evaluate").scores.rows, stages.fingerprint) == (4, first.fingerprint)


OTHER = {"base": {"loss": 4, "accuracy": 0}, "tuned": {"loss": 5, "accuracy": 0}, "rows": 2, "prompts": 0}
SCORES = Scores(
    base={"loss": 2, "accuracy": 0.7, "graders": {"judge": 0.5}, "failedMarks": {"judge": 3}},
    tuned={"loss": 2.1, "accuracy": 0.8, "graders": {"judge": 0.9}, "failedMarks": {"judge": 2}},
    changes={"accuracy": {"difference": 0.1, "verdict": "better"}, "loss": {"difference": 0.1, "verdict": "unclear"}},
    rows=20,
    prompts=20,
    samples={"judge": 18},
    datasets={"other": OTHER},
)


@pytest.mark.parametrize(
    ("rule", "breach"),
    [
        ({"metric": "accuracy", "min": 0.8, "max": 0.8, "worseByAtMost": -0.1}, None),
        ({"metric": "accuracy", "min": 0.81}, "accuracy is 0.8, under the minimum of 0.81"),
        ({"metric": "loss", "max": 2}, "loss is 2.1, over the maximum of 2"),
        ({"metric": "loss", "worseByAtMost": 0.1}, None),
        ({"metric": "loss", "worseByAtMost": 0}, "loss went from 2 to 2.1, and may worsen by at most 0"),
        ({"metric": "validCalls", "min": 0}, "validCalls could not be measured"),
        ({"metric": "accuracy", "better": True}, None),
        ({"metric": "loss", "better": True}, "loss went from 2 to 2.1, with the verdict unclear, and must be better"),
        ({"metric": "loss", "dataset": "other", "max": 3}, "loss on other is 5, over the maximum of 3"),
        ({"metric": "judge", "min": 0.9}, None),
        (
            {"metric": "judge", "worseByAtMost": 0},
            "judge is not known, as its grader failed on 3 of the base model's 20 answers",
        ),
    ],
)
def test_the_gate(rule, breach):
    named = {"datasets": [{"name": "other", "source": "/rows"}], "graders": [{"name": "judge", "type": "exact"}]}
    assert Evaluation(gate=[rule], **named).breaches(SCORES) == ([breach] if breach else [])


@pytest.mark.parametrize("merge", [True, False])
def test_a_job_with_gpus_leaves_the_merge_and_the_push_to_one_with_none(tmp_path, model, alpaca, merge):
    output, writes = {"merge": merge, "hub": {"repo": "ada/tuned"}}, []
    stages = Stages(tmp_path, model, alpaca, {"evaluation": QUICK, "output": output}, training={"maxSteps": 1})
    with pointing_at(hub_handler({}, {}, {"hf_ada": Account("ada")}, writes), token="hf_ada"):
        stages.train()
        for _ in range(2):  # the second is a retry, which finds the scores
            scored = stages.run("evaluate", gpus=1, hardware={"gpus": 1, "emulated": True})
            assert (scored.next, scored.scoring_gpus, scored.files, writes) == ("evaluate", 0, ["adapter"], [])
        last = stages.run("evaluate", hardware={"gpus": 1, "memoryBytes": 80 << 30})
    assert (last.next, last.scores, "model" in last.files) == ("done", scored.scores, merge)
    assert [write[0] for write in writes] == ["create", "commit"]


def test_nothing_is_pushed_until_the_gate_passes_and_nothing_is_scored_or_pushed_twice(tmp_path, model, alpaca):
    repositories, writes = {}, []
    stages = Stages(tmp_path, model, alpaca, {"output": {"merge": True, "hub": {"repo": "ada/tuned"}}})
    strict, mild = (QUICK | {"gate": [{"metric": "loss", "max": most}]} for most in (0.1, 100))
    handler = hub_handler(repositories, {}, {"hf_ada": Account("ada"), "hf_read": Account("ada", "read")}, writes)
    with pointing_at(handler, token="hf_read"), pytest.raises(InputError) as refusal:
        stages.run("prepare", evaluation=mild)
    assert refusal.value.reason == "HubWriteDenied"

    with pointing_at(handler, token="hf_ada"):
        failed = stages.finish(evaluation=strict)
        assert (failed.files, writes) == (["adapter", "model", "report.html"], [])
        assert "over the maximum of 0.1" in stages.workspace.report_file.read_text()
        assert stages.run("prepare", evaluation=mild).scoring_gpus == 0
        assert stages.finish(evaluation=mild).scores == failed.scores
        assert stages.run("prepare", evaluation=mild).next == "done"
        assert [write[:2] for write in writes] == [("create", "ada/tuned"), ("commit", "ada/tuned")]

        Stages(tmp_path, model, alpaca, {"output": {"hub": {"repo": "ada/tuned"}}}, lora={"rank": 2}).finish(
            evaluation=mild
        )
        stages.finish(evaluation=mild)  # the edit is reverted, so the repository has to be too
    assert writes[-1][2].endswith(stages.fingerprint) and len(writes) > 3
    assert {"README.md", "model.safetensors", "tokenizer.json", "chat_template.jinja"} <= repositories[
        "ada/tuned"
    ].keys()
    assert f"{failed.scores.tuned.loss:.3f}" in (stages.result / "README.md").read_text()


def test_a_tracker_gets_one_curve_over_attempts_and_then_the_scores(tmp_path, model, alpaca):
    stages = Stages(tmp_path, model, alpaca, {"tracking": ["tensorboard"], "evaluation": QUICK})
    with pytest.raises(StageError):
        stages.train(at_step={3: terminate})
    scores = stages.finish().scores
    board = EventAccumulator(str(stages.workspace.results / "tensorboard")).Reload()
    curve = board.Scalars("train/loss")
    assert ([point.step for point in curve], [point.value for point in curve]) == (
        [*range(1, 9)],
        pytest.approx(stages.losses),
    )
    assert board.Scalars("scores/tuned/loss")[0].value == pytest.approx(scores.tuned.loss)
