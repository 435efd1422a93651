"""An earlier adapter loads whole, whichever class it was made through, or it is refused."""

import json
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.modeling.loading import load_base
from slurmtune_trainer.modeling.lora import add_adapter, load_adapter, lora_config
from slurmtune_trainer.modeling.merge import write_merged
from slurmtune_trainer.planning.dry_run import dry_run
from support.endpoints import Endpoint
from support.families import make_family
from support.stages import Stages
from support.tiny import weights_of
from support.whole_run import logits

CPU = torch.device("cpu")
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
BY_PATH = {"target_modules": r"model\.layers\.1\..*_proj", "alpha_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 2}}


def make_adapter(folder, base, auto=AutoModelForCausalLM, **settings):
    """Returns its logits."""
    settings = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "init_lora_weights": False} | settings
    model = get_peft_model(auto.from_pretrained(base), LoraConfig(**settings))
    model.save_pretrained(folder)
    return logits(model)


def recipe_of(base, adapter):
    model = {"source": str(base), "adapter": str(adapter)}
    return Recipe.model_validate({"model": model, "datasets": [{"source": "/rows"}]})


@pytest.mark.parametrize(
    ("name", "auto", "settings"),
    [
        ("Qwen3.5", AutoModelForCausalLM, {"modules_to_save": ["lm_head"]}),
        ("Qwen3.5", AutoModelForCausalLM, BY_PATH),
        ("Qwen3.5", AutoModelForImageTextToText, {"exclude_modules": r"model\.visual.*"}),  # as 0.1.0 made them
        ("Qwen3.5 MoE", AutoModelForCausalLM, EXPERTS),
        ("Llama 4", AutoModelForCausalLM, {"target_modules": ["q_proj", "lm_head"]}),
        ("Gemma 3", AutoModelForCausalLM, {}),  # with the tower's layers
    ],
)
def test_an_adapter_of_either_class_gives_its_own_logits(tmp_path, name, auto, settings):
    base, adapter = make_family(tmp_path / "base", name), tmp_path / "adapter"
    expected, recipe = make_adapter(adapter, base, auto, **settings), recipe_of(base, adapter)
    assert dry_run(model_files.find(recipe.model), recipe).trainable
    model = load_base(base, recipe, CPU)
    assert (logits(model) - expected).abs().max() > 0.01
    torch.testing.assert_close(logits(load_adapter(model, adapter)), expected, rtol=0, atol=1e-4)


def test_vllm_gets_the_adapter_in_the_names_of_the_published_class(tmp_path):
    base, adapter = make_family(tmp_path / "base", "Qwen3.5"), tmp_path / "adapter"
    expected, spec = make_adapter(adapter, base), {"source": str(base), "adapter": str(adapter)}
    Endpoint(tmp_path, job_spec={"runtime": {"vllmPython": sys.executable}}, engine="vllm", model=spec).prepare()
    served = json.loads((tmp_path / "directory/menu.json").read_text())["served"][0]["adapter"]
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), served)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)


LAYER = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
DAMAGES = {
    "it lacks model.layers.1.mlp.up_proj": lambda weights: weights.pop(LAYER),
    "it lacks lm_head": lambda weights: weights.pop("base_model.model.lm_head.weight"),
    "no place for model.layers.7": lambda weights: weights.update({LAYER.replace("1", "7"): torch.ones(64, 8)}),
    "up_proj.lora_B has another size": lambda weights: weights.update({LAYER: torch.ones(48, 8)}),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_an_adapter_that_does_not_load_whole_is_an_error_everywhere(tmp_path, model, alpaca, cause):
    for folder in (whole := tmp_path / "whole", adapter := tmp_path / "adapter"):
        make_adapter(folder, model, modules_to_save=["lm_head"])
    DAMAGES[cause](weights := weights_of(adapter))
    save_file(weights, adapter / "adapter_model.safetensors")
    recipe = recipe_of(model, adapter)
    uses = [
        lambda: Stages(tmp_path, recipe.model.choices(), alpaca, task="evaluate").run("prepare"),
        lambda: load_adapter(load_base(model, recipe, CPU), adapter),
        lambda: load_adapter(load_adapter(load_base(model, recipe, CPU), whole), adapter, name="second"),
        lambda: write_merged(model, adapter, recipe, tmp_path / "merged", in_16_bits=True),
    ]
    for use in uses:
        with pytest.raises(InputError, match=cause):
            use()


def test_plain_lora_does_not_ask_for_bitsandbytes(tmp_path, model, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("bitsandbytes", "peft.tuners.lora.bnb"))]:
        monkeypatch.delitem(sys.modules, name)
    recipe = Recipe.model_validate({"model": {"source": str(model)}, "datasets": [{"source": "/rows"}]})
    dry_run(model_files.find(recipe.model), recipe)
    add_adapter(base := load_base(model, recipe, CPU), lora_config(base, recipe.lora), 0).save_pretrained(tmp_path)
    logits(load_adapter(load_base(model, recipe, CPU), tmp_path))
    assert "bitsandbytes" not in sys.modules
