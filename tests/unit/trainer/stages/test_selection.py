"""Validation on the user's own rows, the best step, patience and snapshots."""

import pytest
import torch

from slurmtune_api.exits import Exit
from slurmtune_api.status import RunStatus
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.records import LossHistory, load
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, logits_of, pair_rows, text_rows, weights_of, write_jsonl

pytestmark = pytest.mark.slow
# Eight rows are soon learned by heart.
OVERFITS = {"maxSteps": 40, "learningRate": 2e-2, "schedule": "linear", "validateEvery": 2, "select": "best"}
JOB = {"evaluation": {"prompts": 0}, "checkpoint": {"every": 3, "keep": 1}}


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory, model):
    folder, rows = tmp_path_factory.mktemp("overfitting"), alpaca_rows(16)
    trained, held = write_jsonl(folder / "train.jsonl", rows[:8]), write_jsonl(folder / "held.jsonl", rows[8:])

    def make(root, job=None, method="full", **training):
        job, data = JOB | {"cache": str(folder / "cache")} | (job or {}), {"validation": [{"source": str(held)}]}
        return Stages(root, model, trained, job, method=method, data=data, training=OVERFITS | training)

    return make


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, overfitting):
    stages = overfitting(tmp_path_factory.mktemp("unbroken"), {"checkpoint": {"snapshots": "epoch"}})
    stages.report = stages.finish()
    return stages


def history_of(stages):
    return load(LossHistory, stages.workspace.training_file)


def stop_at(stages, step):
    with pytest.raises(StageError, match=f"Stopped at step {step}"):
        stages.run("train", at_step={step: terminate})


def damage(checkpoint):
    file = next(checkpoint.glob("__0_*"))
    file.write_bytes(file.read_bytes()[::-1])


def test_a_run_that_overfits_ends_with_its_best_step_and_scores_it_on_the_validation_rows(unbroken):
    report, losses = unbroken.report, history_of(unbroken).holdout_losses
    best = report.selected_step
    assert list(losses) == list(range(2, 41, 2)) and 2 < best < 30
    assert losses[best] == min(losses.values()) < losses[40] - 0.1
    assert (report.data.train_rows, report.data.holdout_rows, report.scores.rows) == (8, 8, 8)
    assert report.scores.tuned.loss == pytest.approx(losses[best], abs=1e-3)
    assert_same_weights(unbroken.result, unbroken.workspace.snapshot(best), exactly=True)
    assert not unbroken.workspace.scratch.exists()

    page = unbroken.workspace.report_file.read_text()
    assert f"Selected: step {best}," in page and 'class="holdout selected"' in page and "held.jsonl" in page
    assert f"The result is from step {best}," in (unbroken.result / "README.md").read_text()


def test_each_epoch_has_a_snapshot_that_loads_and_the_plan_counts_them(unbroken, overfitting, tmp_path):
    snapshots = unbroken.workspace.snapshots()
    assert sorted(snapshots) == list(range(2, 41, 2))
    assert not torch.allclose(logits_of(snapshots[2]), logits_of(snapshots[40]))
    plans = [
        overfitting(tmp_path, {"checkpoint": {}}, select=select).run("prepare").plan for select in ("last", "best")
    ]
    assert plans[1].storage_gib - plans[0].storage_gib == pytest.approx(plans[0].checkpoint_gib, abs=1e-4)
    on_disk = sum(file.stat().st_size for folder in snapshots.values() for file in folder.glob("*.safetensors"))
    assert (unbroken.report.plan.storage_gib - plans[1].storage_gib) * 2**30 == pytest.approx(on_disk, rel=0.1)


def test_patience_ends_sooner_with_the_same_result_however_the_run_is_broken(unbroken, overfitting, tmp_path):
    best, stages = unbroken.report.selected_step, overfitting(tmp_path, patience=4)
    stages.run("prepare")
    for step in (best - 1, best, best + 1, best + 5):
        stop_at(stages, step)
    assert stages.workspace.checkpoints(stages.workspace.load_prepared()).steps() == [best, best + 5]
    report = stages.finish()
    assert (report.selected_step, report.progress.step) == (best, best + 8)
    assert_same_weights(stages.result, unbroken.result, exactly=True)

    status = RunStatus()
    status.absorb(report, "/runs")
    assert status.verdict(stages.job_spec("train").evaluation)[2].startswith(f"Stopped early at step {best + 8} of 40")


def test_a_damaged_best_step_is_trained_again(unbroken, overfitting, tmp_path):
    best, stages = unbroken.report.selected_step, overfitting(tmp_path, patience=4)
    stages.run("prepare")
    checkpoint = stages.workspace.checkpoints(stages.workspace.load_prepared()).of_step(best)
    with pytest.raises(StageError, match="best step") as caught:
        stages.run("train", at_step={best + 7: lambda: damage(checkpoint)})
    assert caught.value.code == Exit.FILES_MISSING
    assert_same_weights(stages.train(), unbroken.result, exactly=True)


@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("method", "strategy"), [("full", "fsdp"), ("lora", "fsdp"), ("qlora", "ddp")])
def test_ranks_select_the_best_step_across_a_stop(overfitting, tmp_path, method, strategy):
    stages = overfitting(tmp_path, {"checkpoint": {"snapshots": 2}}, method, patience=2, maxSteps=80)
    stages.run("prepare")
    assert stages.train_on_ranks(2, 3, strategy) == ["Stopped at step 3."] * 2
    assert stages.train_on_ranks(2, None, strategy) == ["done"] * 2
    report = stages.finish()
    assert report.progress.step == report.selected_step + 4
    assert report.scores.tuned.loss == pytest.approx(min(history_of(stages).holdout_losses.values()), abs=2e-2)
    best, last = (stages.workspace.snapshot(step) for step in (report.selected_step, report.progress.step))
    assert_same_weights(stages.result, best, exactly=True)
    assert not any(torch.equal(weights_of(best)[name], weight) for name, weight in weights_of(last).items())


@pytest.mark.parametrize(("task", "rows"), [("dpo", pair_rows), ("pretrain", text_rows)])
def test_validation_rows_get_the_loss_that_training_would_give_them(tmp_path, model, task, rows):
    """The second step trains on the very rows that the first was validated on."""
    source, data = write_jsonl(tmp_path / "rows.jsonl", rows(4)), {"maxLength": 512}
    training = {"maxSteps": 2, "batchSize": 4 if task == "dpo" else 1, "validateEvery": 1}
    stages = Stages(
        tmp_path, model, source, task=task, training=training, data=data | {"validation": [{"source": str(source)}]}
    )
    assert "of data.validation share their prompt with a training row" in stages.run("prepare").warnings[0]
    stages.run("train")
    history = history_of(stages)
    assert history.holdout_losses[1] == pytest.approx(history.losses[1], abs=1e-4) != history.losses[0]


def test_what_cannot_be_validated_is_refused_in_prepare(tmp_path, model, alpaca, pairs):
    with pytest.raises(InputError, match="no row is held out"):
        Stages(tmp_path, model, alpaca, data={"holdoutRows": 0}, training={"patience": 2}).run("prepare")
    with pytest.raises(InputError, match="rows with no rejected answer"):
        Stages(tmp_path, model, pairs, task="dpo", data={"validation": [{"source": str(alpaca)}]}).run("prepare")


def test_the_fingerprint_follows_the_validation_rows_and_not_their_path(tmp_path, model, alpaca):
    def fingerprint(name, count):
        data = {"validation": [{"source": str(write_jsonl(tmp_path / name, alpaca_rows(count)))}]}
        return Stages(tmp_path, model, alpaca, data=data).run("prepare").fingerprint

    assert fingerprint("a.jsonl", 3) == fingerprint("b.jsonl", 3) != fingerprint("a.jsonl", 4)
