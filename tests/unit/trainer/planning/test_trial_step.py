"""What prepare finds by one step of a tiny model, and by the config."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaForCausalLM

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.modeling.loading import context_of, from_config
from slurmtune_trainer.planning import trial_step
from slurmtune_trainer.planning.checks import context_warnings
from slurmtune_trainer.planning.dry_run import dry_run
from support.stages import Stages
from support.tiny import make_model

LARGE = {"model_type": "llama", "num_hidden_layers": 4}


def recipe_of(folder, **fields):
    return Recipe.model_validate({"model": {"source": str(folder)}, "datasets": [{"source": "/rows"}]} | fields)


def shape_of(folder, config, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    recipe = recipe_of(folder, **fields)
    return dry_run(model_files.find(recipe.model), recipe)


def break_llama(monkeypatch, fault):
    real = LlamaForCausalLM.forward

    def forward(model, *arguments, **options):
        output = real(model, *arguments, **options)
        fault(model, output.logits)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)


def test_a_model_that_builds_and_cannot_run_fails_in_prepare(tmp_path, alpaca):
    base = make_model(tmp_path / "base", num_key_value_heads=3)
    with pytest.raises(InputError, match="fails in a training step, with RuntimeError") as raised:
        Stages(tmp_path, base, alpaca).run("prepare")
    assert raised.value.reason == "InvalidModel"


def test_a_large_model_with_no_backward_pass_is_refused_but_can_be_scored(tmp_path, monkeypatch):
    break_llama(monkeypatch, lambda _, logits: logits.sigmoid_().mul_(2))
    with pytest.raises(InputError, match="modified by an inplace operation"):
        shape_of(tmp_path, LARGE)
    assert shape_of(tmp_path, LARGE, task="evaluate").trainable == 0


def test_an_adapter_that_breaks_the_model_is_refused(tmp_path, monkeypatch):
    break_llama(monkeypatch, lambda model, _: model.model.layers[0].mlp.up_proj.__constants__)
    with pytest.raises(InputError, match=r"With this adapter .* Check lora\.targets"):
        shape_of(tmp_path, LARGE)
    assert shape_of(tmp_path, LARGE, lora={"targets": ["q_proj"]}).trained_layers == ["q_proj"]


@pytest.mark.parametrize(
    "fault",
    [lambda _, logits: logits[..., 1000], lambda *_: torch.ones(1).cuda()],
    ids=["only when shrunk", "only without a GPU"],
)
def test_a_failure_that_the_gpus_would_not_have_refuses_nothing(tmp_path, monkeypatch, fault):
    break_llama(monkeypatch, fault)
    assert shape_of(tmp_path, LARGE).trainable


def test_qlora_is_refused_where_the_model_would_read_packed_weights(tmp_path):
    with pytest.raises(InputError, match=r"in 4 bits it fails .* Use method: lora"):
        shape_of(tmp_path, {"model_type": "mamba", "num_hidden_layers": 2}, method="qlora")


def test_an_adapter_on_layers_that_were_cut_is_taken(tmp_path):
    assert shape_of(tmp_path, LARGE, lora={"targets": ["layers.3.mlp.up_proj"]}).trained_layers == ["up_proj"]


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gpt_oss", "gemma4", "nemotron_h"])
def test_a_full_sized_config_shrinks_to_one_that_runs(model_type):
    recipe = recipe_of("/model")
    with torch.device("meta"):
        real = from_config(AutoConfig.for_model(model_type), recipe)
    assert real.num_parameters() > 10**9
    assert trial_step.Trial(real, recipe).has_run


@pytest.mark.parametrize(
    ("method", "quantization", "advice"), [("lora", "gptq", "the 16-bit model"), ("qlora", "fp8", "method: lora")]
)
def test_a_checkpoint_that_cannot_be_dequantized_for_the_method_is_refused(tmp_path, method, quantization, advice):
    with pytest.raises(InputError, match=advice):
        shape_of(tmp_path, LARGE | {"quantization_config": {"quant_method": quantization}}, method=method)


def test_fp8_blocks_that_transformers_would_misplace_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"weight_block_size": [128, 128]}}')
    weights = {"up.weight": torch.zeros(192, 128), "up.weight_scale_inv": torch.ones(2, 1)}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"cannot dequantise up\.weight"):
        model_files.check_weights(tmp_path)


def test_rows_beyond_the_context_are_warned_of(tmp_path, alpaca):
    stages = Stages(tmp_path, make_model(tmp_path / "base", max_position_embeddings=32), alpaca)
    stages.run("prepare")
    prepared = stages.workspace.load_prepared()
    assert "Set data.maxLength to 32" in context_warnings(prepared.shape, prepared.sizes)[0]
    assert context_warnings(prepared.shape, prepared.sizes.model_copy(update={"longest": 32})) == []


def test_yarn_extends_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "rope_theta": 1e6}
    assert context_of(AutoConfig.for_model("qwen2", max_position_embeddings=32768, rope_parameters=yarn)) == 131072
