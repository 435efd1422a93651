"""The task distill, with tiny random models. engine/test_distillation.py has the dense oracle."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from slurmtune_api.headline import headline
from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.core.records import LossHistory, load
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.distillation import Teacher
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.metrics.evaluator import CHAT_PROMPTS
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.stages import train
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.preview import preview
from slurmtune_trainer.stages.train_rollouts import rollouts_for
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.layout import frozen_teacher, trainable_model
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.trainer import Trainer
from slurmtune_trainer.training.validation import TrainingRows
from support import ranks, trl_distillation
from support.adapters import recipe_of, write_adapter
from support.engines import one_rank
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, make_model, make_tokenizer, write_jsonl

pytestmark = pytest.mark.slow
extended = partial(pytest.param, marks=pytest.mark.extended)
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48, initializer_range=0.1)


@pytest.fixture(scope="module")
def distill(tmp_path_factory, model, teacher, alpaca):
    cache = tmp_path_factory.mktemp("cache")

    def make(root, teacher=teacher, on_policy=False, student=model, rows=alpaca, job=None, **recipe):
        named = teacher and {"teacher": teacher if isinstance(teacher, dict) else {"source": str(teacher)}}
        recipe["distill"] = {"onPolicy": on_policy, "maxNewTokens": 6} | (named or {})
        job = {"cache": str(cache), "evaluation": {"prompts": 4}} | (job or {})
        return Stages(root, student, rows, job, task="distill", **recipe)

    return make


@pytest.fixture(scope="module")
def taught(tmp_path_factory, distill, alpaca):
    named = {"datasets": [{"name": "trips", "source": str(alpaca), "split": "train[:20]"}]}
    evaluation = named | {"prompts": 4, "gate": [{"metric": "teacher.kl", "better": True, "dataset": "trips"}]}
    evaluation["graders"] = [{"name": "spaces", "type": "regex", "pattern": " "}]
    stages = distill(tmp_path_factory.mktemp("taught"), job={"evaluation": evaluation})
    stages.report = stages.finish(gpus=0)
    return stages


def test_the_report_shows_base_student_and_teacher_with_the_dense_distance(taught, tmp_path, model, teacher, alpaca):
    scores, workspace = taught.report.scores, taught.workspace
    assert (taught.report.reason, scores.changes["teacher.kl"].verdict) == (None, "better")
    scored = TokenizedData(Path(workspace.eval_set().tokens_path))
    rows = [scored.row(index).sequences[0] for index in scored.contents.holdout]

    @torch.no_grad()
    def logprobs(model):
        parts = [model(torch.tensor([row.tokens])).logits[0, :-1][row.trained[1:]] for row in rows]
        return torch.cat(parts).double().log_softmax(-1)

    wanted = logprobs(AutoModelForCausalLM.from_pretrained(teacher))
    for folder, found in ((model, scores.base), (taught.result, scores.datasets["trips"].tuned)):
        gaps = wanted - logprobs(AutoModelForCausalLM.from_pretrained(folder))
        assert found.teacher_kl == pytest.approx((wanted.exp() * gaps).sum(-1).mean().item(), abs=1e-3)

    same_rows = write_jsonl(tmp_path / "rows.jsonl", alpaca_rows()[:20])
    alone = Stages(tmp_path, teacher, same_rows, {"evaluation": {"prompts": 0}}, task="evaluate").finish().scores
    own = workspace.scored().assessment.teacher["trips"]
    assert (own.loss, own.chat_loss, "spaces" in own.graders) == (pytest.approx(alone.base.loss, abs=1e-3), None, True)
    page = workspace.report_file.read_text()
    assert all(words in page for words in (">student<", ">teacher<", "<h4>Teacher", f"{own.loss:.3f}"))
    assert (
        f"The distance to the teacher went from {scores.base.teacher_kl:.3f} to {scores.tuned.teacher_kl:.3f}" in page
    )
    assert str(teacher) in page and str(teacher) not in (taught.result / "README.md").read_text()
    assert "teacher" in json.loads(workspace.answers_file.read_text().splitlines()[0])

    workspace.scores_file(workspace.eval_set().key, "teacher").unlink()
    workspace.assessment_file(workspace.eval_set()).unlink()
    assert taught.finish(gpus=0).scores == scores and workspace.report_file.read_text().count(">teacher<") > 3


def test_a_run_is_the_teacher_of_another_which_learns_from_prompts_and_resumes_exactly(distill, taught, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["input"]} for row in alpaca_rows()])
    job = {"teacher": str(taught.workspace.results)}
    unbroken, broken = (distill(tmp_path / name, {"fromRun": "taught"}, True, rows=prompts, job=job) for name in "ab")
    scores = unbroken.finish().scores
    assert (scores.headline_metric, scores.tuned.loss) == ("teacher.kl", None)
    assert scores.tuned.teacher_kl < 0.8 * scores.base.teacher_kl
    assert headline(scores) == f"KL {scores.base.teacher_kl:.3f} -> {scores.tuned.teacher_kl:.3f}"
    assert "**Distance to the teacher: " in (unbroken.result / "README.md").read_text()
    with pytest.raises(StageError, match="Stopped at step 3"):
        broken.train(at_step={3: terminate})
    assert_same_weights(broken.train(), unbroken.result, exactly=True)


@pytest.mark.parametrize("method", ["lora", extended("full"), extended("qlora")])
def test_the_base_as_teacher_repairs_a_run_that_failed_its_gate_for_forgetting(
    distill, tmp_path, model, alpaca, method, monkeypatch
):
    gated = {"evaluation": {"prompts": 0, "gate": [{"metric": "chatLoss", "worseByAtMost": 0.3}]}}
    failed = Stages(tmp_path / "failed", model, alpaca, gated, method="qlora" if method == "qlora" else "lora")
    first = failed.finish()
    assert first.reason == "GateFailed"

    if method != "full":
        monkeypatch.delattr(train, "frozen_teacher")
    prompts = write_jsonl(tmp_path / "everyday.jsonl", [{"prompt": prompt} for prompt in CHAT_PROMPTS * 2])
    student, training = {"source": str(model), "adapter": str(failed.result)}, {"maxSteps": 20, "batchSize": 8}
    options = {"method": method, "training": training, "data": {"holdoutRows": 2}}
    repair = distill(tmp_path / "repair", None, True, student, prompts, **options)
    scores = repair.finish().scores
    original = repair.workspace.scored().assessment.teacher[""].chat_loss
    expected = first.scores.base.chat_loss, first.scores.tuned.chat_loss
    assert (original, scores.base.chat_loss) == pytest.approx(expected, abs=2e-3)
    assert scores.tuned.chat_loss < original + 0.3
    if method == "lora":
        repaired = student | {"adapter": str(repair.result)}
        assert Stages(tmp_path / "again", repaired, alpaca, gated, task="evaluate").finish().reason is None


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("on_policy", [False, True], ids=["GKDTrainer", "DistillationTrainer"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_loss_and_gradients_equal_trls(distill, tmp_path, teacher, method, on_policy):
    stages = distill(tmp_path, on_policy=on_policy, method=method, training={"maxGradNorm": 0})
    stages.run("prepare")
    prepared, job = stages.workspace.load_prepared(), Job(stages.new_job("train"), lambda _: None)
    tokens, task, device = TokenizedData(Path(prepared.tokens_path)), task_for(prepared.recipe), torch.device("cpu")

    def runner(token_budget, *, fast=True):
        layout = Layout(Mesh(), token_budget, 0)
        engine = Engine(trainable_model(prepared, layout, device, tokens.contents.stop_token_id))
        other = Engine(frozen_teacher(prepared, layout.mesh, device))
        for one in (engine, other):
            one.configure(optimizations_of(prepared, Hardware(gpus=0), layout).used if fast else [])
        found = MicroBatchRunner(engine, layout, one_rank(device), lambda: None)
        found.forward_pass = task.forward_pass(engine, Teacher(other, prepared.teacher.vocabulary))
        return found

    expected, rows = {}, [0, 1, 2, 3]

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            expected.update(gradients_of(model))

    task.setup(tokens, None)
    models = runner(0, fast=False).model, AutoModelForCausalLM.from_pretrained(teacher), tokens.tokenizer(False)
    settings = {"output_dir": tmp_path / "trl", "max_steps": 1, "max_grad_norm": 0, "use_cpu": True, "bf16": False}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    if on_policy:
        sampler = rollouts_for(job, prepared, tokens, TrainingRows(tokens, None), runner(0))
        samples = task.samples_of_rollouts(sampler.sample(rows, 0, lambda: None, held_out=False))
        del samples[0].sequences[0].tokens[-2:], samples[0].sequences[0].trained[-2:]  # so that lengths differ
        cuts = [(sample.sequences[0].tokens, sample.sequences[0].trained.index(True)) for sample in samples]
        answers = {tuple(sequence[:cut]): sequence[cut:] for sequence, cut in cuts}
        prompts = [tokens.row(row).question.prompt for row in rows]
        oracle = trl_distillation.on_own_answers(*models, prompts, Spy(), **settings)
        oracle._generate_single_turn = lambda prompts, *_, **__: [answers[tuple(prompt)] for prompt in prompts]
    else:
        samples = task.samples(rows)
        oracle = trl_distillation.on_given_answers(*models, [one.sequences[0] for one in samples], Spy(), **settings)
    loss = oracle.train().training_loss
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
    for ours in (runner(0), runner(150), runner(10**6, fast=False)):
        (trainer := Trainer(ours, task, 1)).train_step(samples)
        torch.testing.assert_close(gradients_of(ours.model), expected, rtol=1e-3, atol=2e-6)
        assert trainer.history.losses == pytest.approx([loss], abs=1e-5)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("strategy", "own_base", "options"),
    [
        ("fsdp", False, {}),
        extended("fsdp", False, {"method": "full"}),
        extended("fsdp", True, {}),
        extended("ddp", False, {"on_policy": True}),
        extended("ddp", True, {"on_policy": True}),
    ],
)
def test_ranks_stop_and_resume_to_the_weights_of_one(distill, tmp_path, model, strategy, own_base, options):
    if own_base:
        write_adapter(tmp_path / "earlier", model, recipe_of(model), untrained_token=1)
        options |= {"teacher": None, "student": {"source": str(model), "adapter": str(tmp_path / "earlier")}}
    training = {"maxSteps": 4, "batchSize": 3, "validateEvery": 2}
    alone, stages = (distill(tmp_path / name, training=training, **options) for name in ("alone", "ranks"))
    stages.run("prepare")
    before = ranks.holds_only_its_part if strategy == "fsdp" else None
    assert stages.train_on_ranks(2, 2, strategy, before) == ["Stopped at step 2."] * 2
    assert stages.train_on_ranks(2, None, strategy, ranks.in_chunks) == ["done"] * 2
    assert_same_weights(stages.result, alone.train(), exactly=False)
    ours, expected = (load(LossHistory, one.workspace.training_file) for one in (stages, alone))
    assert ours.losses == pytest.approx(expected.losses, abs=1e-4)
    assert ours.holdout_losses == pytest.approx(expected.holdout_losses, abs=1e-4)


@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_mixture_with_spread_experts_learns_from_a_sharded_teacher_with_an_adapter(distill, tmp_path, method):
    student = make_model(tmp_path / "mixture", router_aux_loss_coef=0.1, **EXPERTS)
    base = make_model(tmp_path / "tied", seed=1, tie_word_embeddings=True)
    write_adapter(tmp_path / "adapter", base, recipe_of(base), untrained_token=1)
    options = {"student": student, "method": method, "training": {"maxSteps": 3, "batchSize": 3}}
    teacher = {"source": str(base), "adapter": str(tmp_path / "adapter")}
    alone, spread = (distill(tmp_path / name, teacher, **options) for name in ("alone", "spread"))
    spread.run("prepare")
    before = partial(ranks.on_mesh, Mesh(1, 2, 2), tmp_path / "gradients", 0)
    assert spread.train_on_ranks(2, None, "fsdp", before) == ["done"] * 2
    alone.train()
    assert spread.losses == pytest.approx(alone.losses, abs=1e-3)


@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("strategy", "method"), [("fsdp", "full"), ("ddp", "full"), ("ddp", "lora")])
def test_bf16_follows_fp32(distill, tmp_path, model, strategy, method):
    write_adapter(tmp_path / "earlier", model, recipe_of(model, targets=["q_proj", "down_proj", "lm_head"]))
    own_base = {"teacher": None, "student": {"source": str(model), "adapter": str(tmp_path / "earlier")}}
    options = {"method": method, "training": {"maxSteps": 4}} | (own_base if method == "lora" else {})
    exact, rounded = (distill(tmp_path / name, **options) for name in ("exact", "rounded"))
    rounded.run("prepare")
    assert rounded.train_on_ranks(2, None, strategy, ranks.in_bf16) == ["done"] * 2
    exact.train()
    assert rounded.losses == pytest.approx(exact.losses, rel=0.1)


@pytest.mark.extended
def test_text_a_student_from_scratch_padding_and_new_tokens(distill, tmp_path, model, alpaca, texts):
    padded = make_model(tmp_path / "padded", seed=1, vocab_size=512, template="qwen3")
    earlier = Stages(tmp_path / "earlier", {"source": str(model), "addTokens": ["Trip 1"]}, alpaca).train()
    cases = {
        "text": {"rows": texts, "teacher": padded},
        "scratch": {"teacher": None, "student": {"source": str(model), "fromScratch": True}},
        "padded": {"student": padded, "teacher": model, "on_policy": True},
        "tokens": {"teacher": None, "student": {"source": str(model), "adapter": str(earlier)}},
    }
    for name, options in cases.items():
        report = distill(tmp_path / name, **options).finish()
        assert report.scores.tuned.teacher_kl < report.scores.base.teacher_kl, name
        assert any("another chat template" in one for one in report.warnings) == (name in ("text", "padded"))


def test_the_teachers_content_decides_the_fingerprint_and_cannot_change_under_a_run(distill, tmp_path, model, teacher):
    copy = shutil.copytree(teacher, tmp_path / "copy")
    stages = distill(tmp_path, copy)
    first = stages.run("prepare").fingerprint
    assert distill(tmp_path / "other").run("prepare").fingerprint == first
    assert distill(tmp_path / "other", on_policy=True).run("prepare").fingerprint != first
    student, found = {"source": str(model), "trustRemoteCode": True}, set()
    for code in ("SCALE = 1", "SCALE = 2"):
        (copy / "modeling_own.py").write_text(code)
        found.add(distill(tmp_path / "other", copy, student=student).run("prepare").fingerprint)
    assert len(found) == 2
    make_model(copy, seed=2, hidden_size=48, initializer_range=0.1)
    with pytest.raises(StageError, match="has changed or gone since prepare"):
        stages.run("train")
    with pytest.raises(InputError, match="has changed since this run was prepared"):
        stages.run("prepare")
    assert stages.run("prepare", fingerprint=None).fingerprint != first


def test_a_teacher_that_cannot_teach_is_refused_with_advice(distill, tmp_path, model, teacher, alpaca):
    def refusal(teacher, **options):
        with pytest.raises(InputError) as caught:
            distill(tmp_path, teacher, **options).run("prepare")
        return str(caught.value)

    assert "no adapter to switch off. Name another model in distill.teacher" in refusal(None)
    assert "it is the student" in refusal(model)
    assert "the student's own weights" in refusal(shutil.copytree(model, tmp_path / "twin"), method="full")
    quantised = Stages(tmp_path / "4-bit", model, alpaca, method="qlora", training={"maxSteps": 1})
    quantised.train()
    run, job = {"fromRun": "quantised"}, dict.fromkeys(["parent", "teacher"], str(quantised.workspace.results))
    assert "the student's own weights" in refusal(run, student=run, job=job)
    assert "Check distill.teacher.source" in refusal(tmp_path / "nowhere")
    assert "same storage" in refusal({"fromRun": "gone"})
    other = shutil.copytree(teacher, tmp_path / "other")
    (tokenizer := make_tokenizer()).add_tokens(["<think>"])
    tokenizer.save_pretrained(other)
    assert "another vocabulary, in 1 of its tokens: '<think>' is unknown to the student" in refusal(other)
    assert "unknown to the teacher" in refusal(teacher, student={"source": str(model), "addTokens": ["<tool>"]})
    for file in other.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in refusal(other)
    assert "has 400 embeddings" in refusal(make_model(tmp_path / "few", vocab_size=400))
    assert "only 64 positions" in refusal(make_model(tmp_path / "gpt2", model_type="gpt2", n_positions=64))


def test_the_plan_counts_the_teacher_and_refuses_one_that_does_not_fit(distill, tmp_path, teacher):
    large = shutil.copytree(teacher, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}  # 56B parameters
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | sizes))

    def plan(teacher, gpus, **options):
        job = {"hardware": {"gpus": gpus, "memoryBytes": 80 * 2**30}}
        stages = distill(tmp_path, teacher, job=job, training={"maxSteps": 10**4}, **options)
        return preview(stages.job_spec("prepare"), 0).plan

    small, shared = plan(teacher, 2), plan(large, 2)
    assert (small.strategy, shared.strategy) == ("ddp", "fsdp")
    assert small.memory_per_gpu_gib < 2 and 53 < shared.memory_per_gpu_gib < 70
    assert shared.estimated_gpu_hours > 100 * small.estimated_gpu_hours
    with pytest.raises(InputError, match=r"beside a teacher of 56.4B parameters.*2 GPUs would fit"):
        plan(large, 1)
    with pytest.raises(InputError, match=r"More GPUs would not help.*set distill.onPolicy to false"):
        plan(large, 8, on_policy=True)
