"""The fused LoRA against PEFT's, where the families' tests do not reach."""

from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.engine.fused_lora import fused
from slurmtune_trainer.modeling.loading import load_base
from support.engines import VOCABULARY, assert_same_step, one_step, tiny_model
from support.tiny import config_of


def adapted(base=None, **settings):
    torch.manual_seed(0)
    base = base or AutoModelForCausalLM.from_config(config_of("qwen2", vocab_size=VOCABULARY))
    model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name or name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.05)
    return model.train()


def seeded_step(model, optimizations, **options):
    torch.manual_seed(1)
    return one_step(model, optimizations, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.3},
        {"target_modules": ["q_proj", "v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 4, "up_proj": 1}},
        {"bias": "all"},
    ],
    ids=["dropout", "some of a group", "ranks and scales that differ", "trained biases"],
)
def test_each_kind_of_adapter_gets_pefts_gradients(settings):
    model = adapted(**settings)
    plain = seeded_step(model, [])
    assert_same_step(seeded_step(model, ["fusedLora"]), plain)
    assert_same_step(seeded_step(model, ["fusedLora", "oneDnn"], checkpointed_share=1, selective=True), plain)


@pytest.mark.slow
def test_a_base_in_4_bits_gets_pefts_gradients(tmp_path):
    tiny_model("llama", adapter=False, hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    recipe = Recipe.model_validate({"model": {"source": "m"}, "datasets": [{"source": "d"}], "method": "qlora"})
    model = adapted(load_base(tmp_path, recipe, torch.device("cpu")))
    plain = one_step(model, [])
    for share, selective in [(0, False), (1, False), (1, True)]:
        assert_same_step(one_step(model, ["fusedLora"], checkpointed_share=share, selective=selective), plain)


def test_a_projection_that_is_given_another_input_than_its_group_computes_its_own():
    model = adapted()
    mlp, (one, other) = model.get_decoder().layers[0].mlp, torch.randn(2, 1, 5, model.config.hidden_size)
    calls = [(mlp.gate_proj, one), (mlp.up_proj, other), (mlp.up_proj, one), (mlp.up_proj, other), (mlp.gate_proj, one)]
    expected = [layer(inputs) for layer, inputs in calls]
    with fused(model):
        torch.testing.assert_close([layer(inputs) for layer, inputs in calls], expected)


def test_under_autocast_an_input_is_cast_once_and_read_by_one_adapter_product():
    model = adapted()
    attention, hidden = model.get_decoder().layers[0].self_attn, torch.randn(1, 7, model.config.hidden_size)
    readers = Counter()

    class Readers(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if isinstance(args[0], torch.Tensor) and len(args[0]) == 7 and not func.is_view:
                readers[func.name()] += args[0].shape[-1] == hidden.shape[-1]
            return func(*args, **kwargs or {})

    projections = attention.q_proj, attention.k_proj, attention.v_proj
    expected = [projection(hidden) for projection in projections]
    with fused(model), torch.autocast("cpu", torch.bfloat16), Readers():
        found = [projection(hidden) for projection in projections]
    assert +readers == {"aten::_to_copy": 1, "aten::mm": 1}
    torch.testing.assert_close([one.float() for one in found], expected, atol=0.01, rtol=0.02)
