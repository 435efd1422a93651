"""The chunked divergence, on every path of the engine, against a dense one in float64."""

from contextlib import closing
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from slurmtune_api.recipe import Lora
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.distillation import DistillationPass, Teacher
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling.lora import add_adapter, lora_config
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.modeling.targets import choose_targets
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.tasks.base import Sample
from slurmtune_trainer.tasks.sft import Sft
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from support.engines import FAMILIES, VOCABULARY, one_rank, rows, tiny_model
from support.tiny import config_of

pytestmark = pytest.mark.slow
FAST = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "oneDnn"]
WEIGHTS = [(index - 1.5) / 20 for index in range(len(rows()))]


def gradients_of(model):
    return {name: weight.grad.float() for name, weight in model.named_parameters() if weight.requires_grad}


def dense(student, teacher, reverse):
    """Through Transformers and PEFT alone, one row at a time."""
    losses = []
    for row in rows():
        tokens, answer = torch.tensor([row.tokens]), torch.tensor(row.trained[1:])
        ours, theirs = (
            model(input_ids=tokens).logits[0, :-1, :VOCABULARY][answer].double().log_softmax(-1)
            for model in (student, teacher)
        )
        first, second = (ours, theirs.detach()) if reverse else (theirs.detach(), ours)
        losses.append((first.exp() * (first - second)).sum())
    sum(weight * loss for weight, loss in zip(WEIGHTS, losses, strict=True)).backward()
    found = torch.stack(losses).detach().float(), gradients_of(student)
    student.zero_grad()
    return found


def chunked(student, teacher, reverse, own=FAST, teachers=FAST, budget=40, checkpointed=0):
    """With no teacher, the student's base is that."""
    samples, losses = [Sample([row]) for row in rows()], torch.zeros(len(WEIGHTS))
    with closing(Engine(student)) as engine, closing(Engine(teacher or tiny_model("llama"))) as other:
        engine.chunk_tokens = 8
        engine.configure([*own, "fusedLora"] if own else [])
        other.configure(teachers)
        runner = MicroBatchRunner(engine, Layout(Mesh(), budget, checkpointed), one_rank(student.device), lambda: None)
        frozen = Teacher(other if teacher else engine, VOCABULARY, shares_weights=not teacher)
        runner.forward_pass = DistillationPass(engine, frozen, reverse=reverse)
        for batch, prefix in runner.micro_batches(samples):
            assert bool(prefix.length) == (own == FAST and budget == 40)
            found = runner.forward([samples[index] for index in batch], prefix, Sft(None).losses)
            (found * torch.tensor(WEIGHTS)[batch]).sum().backward()
            losses[batch] = found.detach()
    found = losses, gradients_of(student)
    student.zero_grad()
    return found


def assert_close(found, expected):
    assert expected[0].min() > 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
def test_losses_and_gradients_equal_a_dense_kl_on_every_path(adapter, reverse):
    student = tiny_model("qwen3", adapter=adapter, vocab_size=VOCABULARY + 8)
    teacher = tiny_model("granite", hidden_size=48, vocab_size=VOCABULARY + 24).eval()
    expected = dense(student, teacher, reverse)
    for path in ({}, {"budget": 10**6, "checkpointed": 1}, {"own": []}, {"teachers": []}):
        assert_close(chunked(student, teacher, reverse, **path), expected)


@pytest.mark.parametrize(("student", "teacher"), [("gemma2", "qwen3_moe"), ("lfm2", "gemma2"), ("llama", "lfm2")])
def test_caps_windows_experts_and_hybrids_on_either_side(student, teacher):
    student, teacher = tiny_model(student), tiny_model(teacher, adapter=False).eval()
    assert_close(chunked(student, teacher, True), dense(student, teacher, True))


@pytest.mark.parametrize(
    ("family", "lora", "trained_token"),
    [
        ("llama", {}, None),
        ("llama", {"targets": ["q_proj", "lm_head", "embed_tokens"]}, None),
        ("llama", {"overrides": {"modules_to_save": ["lm_head", "norm"], "use_dora": True}}, None),
        ("qwen3", {}, 7),
        ("llama", {}, 7),
        ("qwen3_moe", {}, None),
    ],
    ids=["plain", "on the tables", "saved modules", "tied trained rows", "trained rows", "experts"],
)
def test_the_students_own_base_is_its_teacher_with_no_second_model(family, lora, trained_token):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(config_of(family, vocab_size=VOCABULARY, **FAMILIES[family]))
    original, lora = deepcopy(base).eval(), Lora(rank=4, **lora)
    student = add_adapter(base, lora_config(base, lora, trained_token, choose_targets(base, lora).settings), 0).train()
    for weight in student.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    expected = dense(student, original, True)
    for path in ({}, {"checkpointed": 1}, {"own": []}):
        assert_close(chunked(student, None, True, **path), expected)
    assert student.training


def test_a_padding_token_that_the_student_sampled_does_not_reach_the_teacher():
    student, teacher = tiny_model("llama", vocab_size=VOCABULARY + 8), tiny_model("llama", adapter=False)
    distillation = DistillationPass(Engine(student), Teacher(Engine(teacher), VOCABULARY), reverse=True)
    assert distillation.forward([TokenSequence([3, VOCABULARY + 2, 4], [False, True, True])]).logprobs.isfinite().all()
