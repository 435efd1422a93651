"""LoRA and 4 bits on fused experts. PEFT in fp32 is the oracle."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.modeling import experts, quantised_experts
from slurmtune_trainer.modeling.loading import load_base, load_weights
from slurmtune_trainer.modeling.lora import add_adapter, load_adapter, lora_config
from slurmtune_trainer.modeling.targets import choose_targets
from support.engines import assert_same_step, tiny_model
from support.families import make_family

CPU = torch.device("cpu")
TOKENS = torch.randint(20, 200, (3, 11), generator=torch.Generator().manual_seed(0))
# Between them: biases and interleaved gates, no gate, stacks either way round, and experts that see every token.
MIXTURES = ["Qwen3 MoE", "gpt-oss", "Nemotron-H", "Llama 4"]
MIXTURES += [
    pytest.param(name, marks=pytest.mark.extended)
    for name in ("Qwen3.5 MoE", "Qwen3-Next", "Gemma 4 MoE", "DeepSeek-V3", "GLM-4 MoE", "Granite 4 hybrid", "Jamba")
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: make_family(tmp_path_factory.mktemp("base"), name))


def recipe_of(**fields):
    return Recipe.model_validate({"model": {"source": "/model"}, "datasets": [{"source": "/rows"}]} | fields)


def adapted(folder, seed=0, **fields):
    recipe = recipe_of(**fields)
    base = load_base(folder, recipe, CPU)
    targets = choose_targets(base, recipe.lora).settings
    model = add_adapter(base, lora_config(base, recipe.lora, targets=targets), seed)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model


def step(model):
    model.zero_grad()
    losses = -model(input_ids=TOKENS).logits.float().log_softmax(-1).gather(-1, TOKENS.roll(-1, 1)[..., None]).sum(1)
    losses.sum().backward()
    return losses.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def saved_shapes(model):
    """Of the tensors that a forward pass keeps for the backward pass, but for the weights themselves."""
    weights, shapes = {weight.untyped_storage().data_ptr() for weight in model.parameters()}, set()

    def keep(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            shapes.add(tuple(sorted(tensor.shape)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(input_ids=TOKENS)
    return shapes


def stack_shapes(model):
    return {tuple(sorted(one.down_proj.shape)) for one in experts.fused_experts(model)}


@pytest.mark.parametrize("name", MIXTURES)
def test_peft_loads_the_adapter_and_gives_the_same_losses_and_gradients(tmp_path, folder_of, name):
    ours = adapted(folder_of(name), lora={"rank": 3, "overrides": {"use_rslora": True}})  # a rank that needs padding
    ours.save_pretrained(tmp_path, save_embedding_layers=False)
    peft = PeftModel.from_pretrained(load_weights(folder_of(name), recipe_of()), tmp_path, is_trainable=True)
    expected = step(peft)
    assert sum(".experts." in name and bool(gradient.any()) for name, gradient in expected[1].items()) >= 4
    for way in (nullcontext(), experts.grouped(ours)):
        with way:
            assert_same_step(step(ours), expected, name)
            assert not stack_shapes(ours) & saved_shapes(ours), "a second copy of the experts"
    assert stack_shapes(peft) <= saved_shapes(peft)


def test_adapters_are_switched_off_swapped_and_merged_as_in_peft(tmp_path, folder_of):
    folder, logits = folder_of("gpt-oss"), {}
    for seed, name in enumerate(("default", "other")):
        (model := adapted(folder, seed)).save_pretrained(tmp_path / name, save_embedding_layers=False)
        logits[name] = model(input_ids=TOKENS).logits
    base = load_base(folder, recipe_of(), CPU)
    untuned = base(input_ids=TOKENS).logits
    both = load_adapter(load_adapter(base, tmp_path / "default"), tmp_path / "other", name="other")
    base.set_experts_implementation("eager")  # which knows no adapter
    with both.disable_adapter():
        torch.testing.assert_close(both(input_ids=TOKENS).logits, untuned, atol=1e-4, rtol=0)
    for name, expected in logits.items():
        both.set_adapter(name)
        torch.testing.assert_close(both(input_ids=TOKENS).logits, expected)
    torch.testing.assert_close(both.merge_and_unload()(input_ids=TOKENS).logits, logits["other"], atol=1e-3, rtol=0)


def test_in_bf16_an_update_far_below_the_weights_rounding_still_counts():
    model = tiny_model("qwen3_moe", dtype=torch.bfloat16)
    wrapper = model.base_model.model.model.layers[0].mlp.experts
    stacks = wrapper.get_base_layer()
    stacks.down_proj.data[..., 0::2], stacks.down_proj.data[..., 1::2] = 1, -1
    stacks._apply_gate = lambda rows: torch.ones_like(rows[:, :16])  # so the stack's own product is exactly zero
    wrapper.lora_B["default"].weight.data *= 1e-3
    update = wrapper.get_delta_weight("default")
    assert wrapper.parameter_name == "down_proj" and torch.equal(stacks.down_proj + update, stacks.down_proj)
    with experts.grouped(model):
        found = wrapper(torch.ones(4, 32).bfloat16(), torch.arange(4)[:, None], torch.ones(4, 1))
    assert (found - update.float().sum(-1)).norm() < 0.02 * found.norm()


@pytest.mark.parametrize("name", MIXTURES)
def test_qlora_holds_the_experts_in_four_bits_and_computes_as_their_rounded_weights_do(folder_of, name, monkeypatch):
    monkeypatch.setattr(quantised_experts, "_MAX_ELEMENTS", 2048)  # so some stacks are quantised in parts
    ours = adapted(folder_of(name), method="qlora", lora={"rank": 3})
    monkeypatch.setattr("slurmtune_trainer.modeling.loading.quantising_experts", nullcontext)
    rounded = adapted(folder_of(name), method="qlora", lora={"rank": 3})
    for one in experts.fused_experts(rounded):
        for stack in (getattr(one, stack).data for stack in experts.stack_names(one)):
            for part in stack.split(max(2048 // stack[0].numel(), 1)):
                part.copy_(dequantize_4bit(*quantize_4bit(part, compress_statistics=True, quant_type="nf4")))
    assert all(one.down_proj.untyped_storage().nbytes() == 4 for one in experts.fused_experts(ours))
    for way in (nullcontext(), experts.grouped(ours)):
        with way:
            assert_same_step(step(ours), step(rounded), name)
            assert not stack_shapes(ours) & saved_shapes(ours), "a dequantised stack is kept"
