"""A handful of families, from tool data to their model cards. tests/models has all of them."""

import json

import pytest
import torch

from slurmtune_trainer.core.errors import InputError
from support.card_reader import card_reader
from support.families import is_tower, make_family
from support.stages import Stages
from support.tiny import make_model, weights_of
from support.whole_run import JOB_SPEC, SHORT, assert_family_works

pytestmark = pytest.mark.slow
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP, EXPERTS = {"gate_proj", "up_proj", "down_proj"}, {"experts.gate_up_proj", "experts.down_proj"}
DELTA_NET = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
TRAINED = {
    "Qwen3.5": ATTENTION | MLP | DELTA_NET,
    "gpt-oss in MXFP4": ATTENTION | EXPERTS | {"router"},
    "Llama 4": ATTENTION | MLP | EXPERTS | {"router"},
    "Mistral 3 in FP8": ATTENTION | MLP,
    "Nemotron-H": ATTENTION | {"in_proj", "up_proj", "down_proj", "gate", "experts.up_proj", "experts.down_proj"},
    "Qwen3 MoE": ATTENTION | EXPERTS | {"gate"},
}


@pytest.fixture(autouse=True)
def short_chats(monkeypatch):
    monkeypatch.setattr("slurmtune_trainer.metrics.evaluator.CHAT_ANSWER_TOKENS", 2)


@pytest.fixture(scope="module")
def logits_by_card():
    with card_reader() as reader:
        yield reader


@pytest.mark.xdist_group("families")
@pytest.mark.parametrize("name", TRAINED)
def test_the_plan_lists_what_is_trained_and_the_cards_load_it(tmp_path, xlam, logits_by_card, name):
    stages, report = assert_family_works(tmp_path, name, xlam, logits_by_card)
    assert set(report.plan.trained_layers) == TRAINED[name]
    assert ("FP8" in (stages.workspace.load_prepared().shape.unshardable or "")) == ("FP8" in name)
    assert "quantization_config" not in json.loads((stages.workspace.model / "config.json").read_text())


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen3 MoE"])
def test_full_tuning_moves_the_language_model_and_leaves_a_tower_alone(tmp_path, alpaca, name):
    base = make_family(tmp_path / "base", name)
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
