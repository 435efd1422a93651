"""The sizes that the plan needs of a model, from its weights' shapes."""

from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from slurmtune_trainer.modeling import loading
from slurmtune_trainer.modeling.experts import fused_experts, stack_names


def sizes_of(model: PreTrainedModel) -> dict[str, Any]:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    setting = partial(loading.setting, config)
    heads = setting("num_attention_heads") or 1
    head_width = setting("head_dim") or config.hidden_size // heads
    decoder = dict(model.get_decoder().base_model.named_parameters())  # Llama 4's decoder includes its LM head
    experts = sum(weight.numel() for name, weight in decoder.items() if ".experts." in name)
    top_k = setting("num_experts_per_tok", "top_k_experts") if experts else None
    active_share = top_k / setting("num_experts", "num_local_experts", "n_routed_experts") if top_k else 1
    in_layers = sum(weight.numel() for weight in decoder.values()) - config.vocab_size * config.hidden_size
    linear = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not head]
    stacks = [getattr(part, name) for part in fused_experts(model) for name in stack_names(part)]
    width = setting("moe_intermediate_size", "intermediate_size") or 4 * config.hidden_size
    return {
        "parameters": model.num_parameters(),
        "stored_bytes": model.dtype.itemsize,
        "quantisable": sum(layer.weight.numel() for layer in linear) + sum(stack.numel() for stack in stacks),
        "active": round(in_layers - experts * (1 - active_share)) + head.weight.numel(),
        "expert_parameters": experts,
        "active_expert_parameters": round(experts * active_share),
        "experts_per_token": top_k or 0,
        "largest_layer": in_layers // config.num_hidden_layers,
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "queries": heads * head_width,
        "keys": (setting("num_key_value_heads") or heads) * head_width,
        "feed_forward": width * (top_k or 1),
        "vocabulary": config.vocab_size,
        "tied_embeddings": head.weight is model.get_input_embeddings().weight,
        "positions": loading.positions_of(config),
        "context": loading.context_of(config),
    }


def trainable_in_experts(trained: dict[str, torch.nn.Parameter]) -> int:
    return sum(weight.numel() for name, weight in trained.items() if ".experts." in name)
