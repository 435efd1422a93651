"""Finishing a run early, and making one longer: neither pays for a step twice."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Training
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.records import LossHistory, load
from slurmtune_trainer.data.sampler import full_steps, is_due, rows_of_step, times_due, total_steps
from slurmtune_trainer.training.trainer import Trainer
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, pair_rows, write_jsonl

CONSTANT = {"maxSteps": None, "schedule": "constant", "warmupSteps": 2, "learningRate": 1e-2}
JOB = {"evaluation": {"prompts": 0}, "checkpoint": {"snapshots": "epoch"}}


@pytest.fixture
def steps_taken(monkeypatch):
    taken, real = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, samples: (real(self, samples), taken.append(self.step)))
    return taken


@pytest.mark.slow
def test_the_rate_rises_for_warmup_steps(tmp_path, model, alpaca, monkeypatch):
    rates, real = [], Trainer._optimizer_step
    monkeypatch.setattr(Trainer, "_optimizer_step", lambda self, rate: (real(self, rate), rates.append(rate)))
    Stages(tmp_path, model, alpaca, training=CONSTANT | {"maxSteps": 5, "warmupSteps": 4}).train()
    assert rates == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])


@given(st.integers(1, 30), st.integers(1, 12), st.floats(0.1, 4))
def test_a_longer_run_shares_every_full_step_and_each_epoch_ends_in_one_step(rows, batch, epochs):
    short, longer = (Training(epochs=count, batch_size=batch) for count in (epochs, epochs + 1))
    for step in range(full_steps(short, rows)):
        assert rows_of_step(short, rows, step) == rows_of_step(longer, rows, step)
        assert is_due("epoch", step + 1, short, rows) == is_due("epoch", step + 1, longer, rows)
    assert times_due("epoch", total_steps(short, rows), short, rows) == max(round(rows * epochs), 1) // rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rows", "repeated", "selection"),
    [
        ("sft", alpaca_rows(14), 0, {}),
        ("sft", alpaca_rows(13), 1, {"select": "best", "validateEvery": 4}),  # its last batch is short
        ("dpo", pair_rows(14), 0, {}),
    ],
)
def test_a_third_epoch_trains_one_and_equals_an_unbroken_run(
    tmp_path, model, steps_taken, task, rows, repeated, selection
):
    source = write_jsonl(tmp_path / "rows.jsonl", rows)

    def run_of(folder, epochs):
        training, job = CONSTANT | selection | {"epochs": epochs}, JOB | {"cache": str(tmp_path / "cache")}
        return Stages(tmp_path / folder, model, source, job, task=task, data={"holdoutRows": 2}, training=training)

    two, three, unbroken = run_of("run", 2), run_of("run", 3), run_of("unbroken", 3)
    two.train()
    unbroken.train()
    steps_taken.clear()
    report = three.run("prepare")
    assert (report.progress.step, report.warnings) == (6 - repeated, [])
    three.run("train")
    assert steps_taken == list(range(7 - repeated, 10))
    assert three.fingerprint == unbroken.fingerprint != two.fingerprint
    assert_same_weights(three.result, unbroken.result, exactly=True)
    histories = [load(LossHistory, one.workspace.training_file) for one in (three, unbroken)]
    assert histories[0] == histories[1]
    assert sorted(three.workspace.snapshots()) == sorted(unbroken.workspace.snapshots()) == [3, 6, 9]
    assert two.run("prepare").files == ["adapter"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"schedule": "cosine"}, "a cosine schedule depends on the length"),
        ({"warmupSteps": None}, "training.warmup is a share of the length"),
        ({"select": "best"}, "without training.validateEvery"),
        ({}, "the shorter run's checkpoint is gone"),
        ({}, "its rows or its model are not the shorter run's"),
    ],
)
def test_a_longer_run_that_cannot_go_on_says_so(tmp_path, model, changes, cause):
    source = write_jsonl(tmp_path / "rows.jsonl", alpaca_rows())
    short, longer = (Stages(tmp_path, model, source, training=CONSTANT | changes | {"maxSteps": n}) for n in (2, 4))
    short.train()
    assert short.workspace.scratch.exists() == (not changes)
    if "gone" in cause:
        shutil.rmtree(short.workspace.scratch)
    elif "rows" in cause:
        write_jsonl(source, alpaca_rows(41))
    report = longer.run("prepare")
    assert report.progress.step == 0
    assert f"Training starts over, since {cause}" in report.warnings[0] and "model.fromRun" in report.warnings[0]


@pytest.mark.slow
def test_finish_scores_what_was_learned_under_its_own_fingerprint_and_the_run_goes_on(
    tmp_path, model, alpaca, steps_taken
):
    job = JOB | {"checkpoint": {"snapshots": 3}, "cache": str(tmp_path / "cache")}
    stages, unbroken = (Stages(tmp_path / name, model, alpaca, job) for name in ("run", "unbroken"))
    unbroken.train()
    steps_taken.clear()
    with pytest.raises(InputError, match="No step has been saved"):
        stages.run("prepare", finish=True)
    stages.run("prepare")
    with pytest.raises(StageError, match="Stopped at step 3"):
        stages.run("train", at_step={3: terminate})

    report = stages.finish(finish=True)
    early = stages.workspace
    assert (report.finished_step, report.progress.step, report.progress.total_steps) == (3, 3, 8)
    assert report.scores and report.progress.holdout_loss and stages.fingerprint != unbroken.fingerprint
    assert_same_weights(stages.result, unbroken.workspace.snapshot(3), exactly=True, moved=1e-3)
    for page in (early.report_file, early.adapter / "README.md"):
        assert "finished on request at step 3 of 8" in page.read_text()

    assert stages.finish().finished_step is None
    assert steps_taken == list(range(1, 9)) and stages.fingerprint == unbroken.fingerprint
    assert_same_weights(stages.result, unbroken.result, exactly=True)
    assert early.intact_weights() == ["adapter"]
    assert stages.run("prepare", finish=True).fingerprint == unbroken.fingerprint


@pytest.mark.slow
def test_finish_falls_back_from_a_damaged_checkpoint_and_outlives_the_others(tmp_path, model, alpaca):
    stages = Stages(tmp_path, model, alpaca, JOB | {"checkpoint": {"every": 2}})
    stages.run("prepare")
    with pytest.raises(StageError, match="Stopped at step 3"):
        stages.run("train", at_step={3: terminate})
    file = next(stages.workspace.scratch.glob("step-*3/__0_*"))
    file.write_bytes(file.read_bytes()[::-1])
    assert stages.run("prepare", finish=True).finished_step == 3
    with pytest.raises(StageError, match="step 3 is damaged") as caught:
        stages.run("train", finish=True)
    assert caught.value.code == Exit.FILES_MISSING
    assert stages.finish(finish=True).finished_step == 2

    shutil.rmtree(tmp_path / "scratch")
    again = stages.run("prepare", finish=True, fingerprint=None)
    assert (again.next, again.finished_step) == ("done", 2)
