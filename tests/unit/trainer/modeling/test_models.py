"""Each family as a tiny random model with its real chat template, from tool data to a merged model."""

import pytest
import torch

from slurmtune_trainer.core.errors import InputError
from support.stages import Stages
from support.tiny import logits_of, make_model, weights_of

pytestmark = pytest.mark.slow
DENSE = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": ("llama3_1", "<|eot_id|>", {}, DENSE),
    "qwen2": ("qwen2_5", "<|im_end|>", {}, DENSE),
    "qwen3": ("qwen3", "<|im_end|>", {}, DENSE),
    "qwen3_moe": ("qwen3", "<|im_end|>", EXPERTS, [*DENSE[:4], "gate", "experts.gate_up_proj", "experts.down_proj"]),
    "mistral": ("mistral", "</s>", {}, DENSE),
    "gemma2": ("gemma", "</s>", {}, DENSE),
    "gemma3": ("gemma3", "</s>", {}, DENSE),
    "phi3": ("phi3", "<|endoftext|>", {}, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]),
}
JOB_SPEC = {"evaluation": {"prompts": 2, "maxNewTokens": 4}, "output": {"merge": True}}
SHORT = {"training": {"maxSteps": 4, "batchSize": 2}, "data": {"holdoutRows": 2}}


@pytest.fixture(autouse=True)
def short_chats(monkeypatch):
    monkeypatch.setattr("slurmtune_trainer.metrics.evaluator.CHAT_ANSWER_TOKENS", 2)


def family(tmp_path, name):
    template, eos, changes, _ = FAMILIES[name]
    return make_model(tmp_path / name, model_type=name, template=template, eos=eos, **changes)


def is_tower(name):
    return "vision" in name or "projector" in name


@pytest.mark.parametrize("name", FAMILIES)
def test_the_plan_lists_what_is_trained_and_the_merge_holds_it(tmp_path, xlam, name):
    base = family(tmp_path, name)
    stages = Stages(tmp_path, base, xlam, JOB_SPEC, **SHORT)
    report = stages.finish()
    assert report.scores.tuned.loss < report.scores.base.loss
    assert report.scores.tuned.valid_calls is not None
    assert sorted(report.plan.trained_layers) == sorted(FAMILIES[name][3])
    adapter = weights_of(stages.result)
    assert report.plan.trainable_parameters == sum(weight.numel() for weight in adapter.values())
    assert not any(map(is_tower, adapter))

    before, merged = weights_of(base), weights_of(stages.workspace.model)
    assert merged.keys() == before.keys()
    assert all(torch.equal(merged[key], before[key].bfloat16()) for key in filter(is_tower, before))
    assert any(map(is_tower, before)) == (name == "gemma3")
    tuned = logits_of(stages.result)
    assert (logits_of(stages.workspace.model) - tuned).norm() < 0.3 * (logits_of(base) - tuned).norm()


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe"])
def test_full_tuning_moves_the_language_model_and_leaves_a_tower_alone(tmp_path, alpaca, name):
    base = family(tmp_path, name)
    before, after = weights_of(base), weights_of(Stages(tmp_path, base, alpaca, method="full", **SHORT).train())
    assert {key for key in before if torch.equal(before[key], after[key])} == set(filter(is_tower, before))


CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(tmp_path, alpaca, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = make_model(
        tmp_path / "base", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    (base / "own.py").write_text(CODE)
    (base / "config.json").write_text((base / "config.json").read_text().replace('"llama"', '"own"'))
    with pytest.raises(InputError, match=r"model\.trustRemoteCode"):
        Stages(tmp_path, base, alpaca).run("prepare")
    stages = Stages(tmp_path, {"source": str(base), "trustRemoteCode": True}, alpaca, JOB_SPEC, **SHORT)
    assert stages.finish().scores
    assert (stages.workspace.model / "own.py").read_text() == CODE


def test_answers_end_where_a_models_positions_do(tmp_path, alpaca):
    base = make_model(tmp_path / "base", model_type="gpt2", max_position_embeddings=100)
    job_spec = {"evaluation": {"prompts": 2, "maxNewTokens": 500}}
    assert Stages(tmp_path, base, alpaca, job_spec, **SHORT).finish().scores.base.capped_answers == 2
