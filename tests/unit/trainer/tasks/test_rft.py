"""The task rft, with tiny random models and a reward for which they need no skill."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from slurmtune_api.evaluation import Evaluation
from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import Hardware
from slurmtune_api.status import RunStatus
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.records import LossHistory, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.train_rollouts import rollouts_for
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training import rollouts
from slurmtune_trainer.training.layout import trainable_model
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.trainer import Trainer
from slurmtune_trainer.training.validation import TrainingRows
from support.engines import one_rank
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, write_jsonl

pytestmark = pytest.mark.slow
DIGITS = "sum(map(str.isdigit, sample['output_text'])) / max(len(sample['output_text']), 1)"
TRAINING = {"maxSteps": 12, "batchSize": 4, "learningRate": 2e-2, "validateEvery": 4, "select": "best"}


def python_reward(value, name="digits", before="", **fields):
    source = f"import os\ndef grade(sample, item):\n    {before}\n    return {value}\n"
    return {"name": name, "type": "python", "source": source} | fields


@pytest.fixture(scope="module")
def rft(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("rft")
    rows = [{"prompt": f"{row['instruction']} {row['input']}"} for row in alpaca_rows(24)]
    prompts = write_jsonl(folder / "prompts.jsonl", rows)

    def make(root, rewards=None, job=None, training=None, settings=None, **recipe):
        rewards = rewards or [python_reward(DIGITS)]
        job = {"cache": str(folder / "cache"), "evaluation": {"prompts": 4}} | (job or {})
        recipe |= {"rft": {"rewards": rewards, "maxNewTokens": 6} | (settings or {}), "task": "rft"}
        return Stages(root, model, prompts, job, training=TRAINING | (training or {}), **recipe)

    return make


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, rft):
    job = {"evaluation": {"graders": [python_reward(DIGITS)]}}
    stages = rft(tmp_path_factory.mktemp("unbroken"), job=job)
    stages.report = stages.finish()
    return stages


def history_of(stages):
    return load(LossHistory, stages.workspace.training_file)


def test_the_reward_rises_and_is_what_status_and_the_report_show(unbroken):
    history, report = history_of(unbroken), unbroken.report
    assert len(history.rewards) == 12 and sum(history.rewards[-3:]) > 1.3 * sum(history.rewards[:3])
    assert list(history.holdout_rewards) == [4, 8, 12] and not history.holdout_losses
    assert history.holdout_rewards[report.selected_step] == max(history.holdout_rewards.values())
    # Validation and scoring see the same answers, and mark them alike.
    assert report.scores.tuned.graders["digits"] == pytest.approx(max(history.holdout_rewards.values()), abs=1e-3)
    progress = report.progress
    assert (progress.loss, progress.curve, progress.reward) == (None, None, round(history.rewards[-1], 4))
    assert 0 < progress.answer_tokens <= 6 and progress.capped_answers > 0.5 and progress.mixed_groups is not None
    assert json.loads(unbroken.workspace.training_file.read_text())["rewards"] == history.rewards
    status = RunStatus(progress=progress.model_copy(update={"step": 8}), selected_step=4)
    said = "as the held-out reward no longer rose. The result is from step 4, which had the highest held-out reward."
    assert said in status.verdict(Evaluation())[2]
    page = unbroken.workspace.report_file.read_text()
    assert all(words in page for words in ("Reward by step", "rewards differ", "Answer length", "highest held-out"))


@pytest.mark.parametrize(("method", "temperature"), [("lora", 1.0), ("full", 0.7)])
def test_gradients_equal_those_of_trls_grpo_trainer_on_the_same_samples(rft, tmp_path, method, temperature):
    stages = rft(tmp_path, settings={"temperature": temperature}, training={"maxGradNorm": 0}, method=method)
    stages.run("prepare")
    prepared, job = stages.workspace.load_prepared(), Job(stages.new_job("train"), lambda _: None)
    tokens, task = TokenizedData(Path(prepared.tokens_path)), task_for(prepared.recipe)

    def runner(token_budget, *, fast=True):
        layout, ranks = Layout(Mesh(), token_budget, 0), one_rank(torch.device("cpu"))
        engine = Engine(trainable_model(prepared, layout, ranks.device, tokens.contents.stop_token_id))
        engine.configure(optimizations_of(prepared, Hardware(gpus=0), layout).used if fast else [])
        return MicroBatchRunner(engine, layout, ranks, lambda: None)

    sampler = rollouts_for(job, prepared, tokens, TrainingRows(tokens, None), runner(0))
    groups = sampler.sample([0, 1, 2], 0, lambda: None, held_out=False)
    groups[0][1] = replace(groups[0][0], reward=0.3)  # one answer twice
    groups[1] = [replace(rollout, reward=0.1) for rollout in groups[1]]  # no gradient, but tokens that count
    short = groups[2][0]
    sequence = replace(short.sequence, tokens=short.sequence.tokens[:-3], trained=short.sequence.trained[:-3])
    groups[2][0] = replace(short, sequence=sequence, logprobs=short.logprobs[:-3], reward=0.9)
    expected = trls_gradients(runner(0, fast=False).model, groups, prepared, tmp_path)
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3

    samples = task.samples_of_rollouts(groups)
    assert len(samples) == 23 and {sample.group for sample in samples if sample.has_gradient} == {0, 2}
    for ours in (runner(0), runner(60), runner(10**6), runner(10**6, fast=False)):
        (trainer := Trainer(ours, task, 1)).train_step(samples)
        torch.testing.assert_close(gradients_of(ours.model), expected, rtol=1e-3, atol=1e-6)
        trainer.checked_loss(samples[:1], "loss")  # as after a run's last update
        assert task.step_values()["train/sampler_gap"] < 1e-4


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}


def trls_gradients(model, groups, prepared, folder):
    flat, found = [rollout for group in groups for rollout in group], {}
    lengths = [len(rollout.logprobs) for rollout in flat]
    fixed = {
        "prompt_ids": [one.sequence.tokens[:-length] for one, length in zip(flat, lengths, strict=True)],
        "completion_ids": [one.sequence.tokens[-length:] for one, length in zip(flat, lengths, strict=True)],
        "logprobs": [one.logprobs for one in flat],
    }

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.update(gradients_of(model))

    settings = {"num_generations": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": len(groups)}
    settings |= {"scale_rewards": "none", "max_grad_norm": 0, "temperature": prepared.recipe.rft.temperature}
    settings |= {"max_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True, "bf16": False}
    GRPOTrainer(
        model,
        reward_funcs=lambda **_: [rollout.reward for rollout in flat],
        args=GRPOConfig(output_dir=folder / "trl", **settings),
        train_dataset=Dataset.from_list([{"prompt": "unused"}] * len(groups)),
        processing_class=AutoTokenizer.from_pretrained(prepared.start.model),
        rollout_func=lambda *_: dict(fixed),
        callbacks=[Spy()],
    ).train()
    return found


def before_the_call(monkeypatch, number, action):
    """Acts in the midst of that call of the sampler."""
    real, calls = rollouts.fill_answers, []

    def fill_answers(engine, requests, stops, heartbeat):
        calls.append(requests)
        if len(calls) == number:
            action()
        real(engine, requests, stops, heartbeat)
        assert len(calls) != number, "it went on sampling"

    monkeypatch.setattr(rollouts, "fill_answers", fill_answers)


def test_stops_in_mid_sampling_and_a_kill_change_nothing(unbroken, rft, tmp_path, monkeypatch):
    stages = rft(tmp_path, job={"checkpoint": {"every": 5, "keep": 1}})
    stages.run("prepare")
    # The first step, the third, the validation of the fourth, and that again.
    for call, step in [(1, 0), (3, 2), (3, 4), (1, 4)]:
        with monkeypatch.context() as patch, pytest.raises(StageError, match=f"Stopped at step {step}") as caught:
            before_the_call(patch, call, terminate)
            stages.run("train")
        assert caught.value.code == Exit.STOPPED
        assert stages.workspace.checkpoints(stages.workspace.load_prepared()).steps() == [step] * bool(step)
    with pytest.raises(ZeroDivisionError):
        stages.run("train", at_step={7: lambda: 1 / 0})
    assert_same_weights(stages.train(), unbroken.result, exactly=True)
    assert history_of(stages) == history_of(unbroken)


def test_sampling_that_outlasts_the_budget_is_abandoned(rft, tmp_path, monkeypatch):
    stages, now = rft(tmp_path), time.time()
    stages.run("prepare")
    before_the_call(monkeypatch, 2, lambda: monkeypatch.setattr(time, "time", lambda: now + 10**4))
    with pytest.raises(StageError, match="Stopped at step 1") as caught:
        stages.run("train", deadline=now + 10**4)
    assert caught.value.code == Exit.BUDGET_SPENT


@pytest.mark.xdist_group("ranks")
def test_ranks_share_the_prompts_and_resume_to_the_weights_of_one(rft, tmp_path):
    training = {"maxSteps": 3, "batchSize": 3, "learningRate": 3e-3, "validateEvery": 2, "select": "last"}
    alone, stages = rft(tmp_path / "alone", training=training), rft(tmp_path, training=training)
    stages.run("prepare")
    assert stages.train_on_ranks(2, 2) == ["Stopped at step 2."] * 2
    assert stages.train_on_ranks(2) == ["done"] * 2
    assert_same_weights(stages.result, alone.train(), exactly=False)
    assert history_of(stages).rewards == pytest.approx(history_of(alone).rewards)
    assert history_of(stages).holdout_rewards == pytest.approx(history_of(alone).holdout_rewards)


@pytest.mark.parametrize(
    ("value", "steps", "found", "advice"),
    [("1.0", 100, "In 8 steps, none of 32 prompts", "harder prompts"), ("0.0", 2, "In 2 steps", "rft.maxNewTokens")],
)
def test_a_run_with_no_signal_stops_with_advice(rft, tmp_path, value, steps, found, advice):
    with pytest.raises(InputError, match=f"{found}.*{advice}") as caught:
        rft(tmp_path, [python_reward(value)], training={"maxSteps": steps}).train()
    assert caught.value.reason == "NoRewardSignal"


def test_an_answer_that_a_reward_fails_on_is_left_out_and_an_outage_loses_no_prompt(unbroken, rft, tmp_path):
    down = tmp_path / "down"
    stages = rft(tmp_path, [python_reward(DIGITS, before=f"assert not os.path.exists({str(down)!r})")])
    stages.run("prepare")
    with pytest.raises(InputError, match=r"failed on 32 of the last 32 answers. Most often in digits") as caught:
        stages.run("train", at_step={2: down.touch})
    assert caught.value.reason == "RewardFailed"
    down.unlink()
    assert_same_weights(stages.train(), unbroken.result, exactly=True)

    # Were a failure a 0, these rewards would differ.
    rarely = "import zlib; assert not sample['output_text'] or zlib.crc32(sample['output_text'].encode()) % 61"
    flaky, warnings = rft(tmp_path / "flaky", [python_reward("1.0", before=rarely)]), []
    flaky.run("prepare")
    job = Job(flaky.new_job("train"), lambda said: warnings.append(said.get("report", {}).get("progress", {})))
    with pytest.raises(InputError, match="Every answer had the full reward"):
        run_stage(job)
    assert any("A reward failed on" in progress.get("warning", "") for progress in warnings)


def test_rewards_decide_the_fingerprint_and_their_code_cannot_change_under_a_run(rft, tmp_path):
    file = tmp_path / "reward.py"
    file.write_text(python_reward(DIGITS)["source"])
    reward = {"name": "digits", "type": "python", "source": str(file)}

    def fingerprint(rewards, **settings):
        return rft(tmp_path, rewards, settings=settings).run("prepare").fingerprint

    stages = rft(tmp_path, [reward])
    first = stages.run("prepare").fingerprint
    assert fingerprint([reward | {"name": "other", "timeout": "5m"}]) == first
    others = [fingerprint([reward | {"weight": 2}]), fingerprint([reward], samples=4)]
    file.write_text(python_reward("0.5")["source"])
    assert len({first, fingerprint([reward]), *others}) == 4
    for stage in ("prepare", "train"):
        with pytest.raises(InputError, match="A reward's source has changed"):
            stages.run(stage)


def test_a_reward_that_is_edited_before_scoring_gets_a_warning(rft, tmp_path):
    file = tmp_path / "reward.py"
    file.write_text(python_reward(DIGITS)["source"])
    reward = {"name": "digits", "type": "python", "source": str(file)}
    stages = rft(tmp_path, [reward], {"evaluation": {"graders": [reward], "prompts": 1}}, {"maxSteps": 1})
    stages.train()
    file.write_text(python_reward("1.0")["source"])
    assert "A reward's source has changed since training" in stages.finish().warnings[0]


def test_the_plan_counts_sampling_and_refuses_what_would_need_sharding(rft, tmp_path):
    def plan(hardware=None, **settings):
        job = {"hardware": {"gpus": 2, "memoryBytes": 80 * 2**30} | (hardware or {})}
        return rft(tmp_path, job=job, settings=settings, training={"maxSteps": 10**4}).run("prepare").plan

    short, long, many = plan(), plan(maxNewTokens=2**15), plan(maxNewTokens=2**15, samples=256)
    assert 20 * short.estimated_gpu_hours < long.estimated_gpu_hours < many.estimated_gpu_hours
    assert short.memory_per_gpu_gib <= long.memory_per_gpu_gib < many.memory_per_gpu_gib
    with pytest.raises(InputError, match="cannot shard a model that samples its own answers"):
        plan({"strategy": "fsdp"})
    with pytest.raises(InputError, match=r"More GPUs would not help.*maxNewTokens"):
        plan({"memoryBytes": 2 * 2**30}, maxNewTokens=2**15, samples=256)
