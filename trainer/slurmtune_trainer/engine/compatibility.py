"""Which optimizations a model's architecture rules out, and why. It needs no weights."""

import inspect
import math
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedConfig

from slurmtune_api.results import Optimization
from slurmtune_trainer.engine.fused_lora import plain_lora_layers
from slurmtune_trainer.engine.linear_attention import convolution_of, mixers_of
from slurmtune_trainer.modeling.experts import has_routed_experts
from slurmtune_trainer.modeling.loading import TINY_PARAMETERS, LanguageModel, layers_of, setting, unwrap

_MAX_FLASH_HEAD_DIM = 256


def find_unsupported(model: LanguageModel, *, trains: bool, longest: float = math.inf) -> dict[Optimization, str]:
    decoder, layers = unwrap(model).get_decoder(), layers_of(model)
    config = decoder.config
    mixers = mixers_of(model)
    # A model that can use flash attention tells the attention function all that its mask would have said.
    # Hybrids have the interface without declaring it.
    declared = ("flash_attn",) if mixers else ("attention_backend", "flash_attn")
    has_interface = layers and all(getattr(decoder, f"_supports_{kind}", False) for kind in declared)
    # Eager attention is for what SDPA cannot do. Of that, flash attention can do only sinks.
    needs_eager = config._attn_implementation == "eager" and not any(
        hasattr(part, "sinks") for part in decoder.modules()
    )
    has_experts = any(name.endswith("experts") for name, _ in decoder.named_modules())
    has_dropout = trains and _has_dropout(model)
    rules: list[tuple[Optimization, object, str]] = [
        ("packing", not has_interface, "the model's attention cannot be replaced"),
        ("packing", _mixes_tokens_otherwise(decoder, mixers), "some layers are no plain attention"),
        ("packing", layers and _window_only_in_mask(config, layers[0]), "the model keeps its window in its mask"),
        ("sharedPrefix", longest > _unscaled_positions(config), "positions are scaled by a row's length"),
        ("sharedPrefix", has_dropout, "each row draws its own dropout"),
        ("lastLayer", not (layers and hasattr(layers[-1], "mlp")), "the last layer has no separate MLP"),
        ("fusedLora", isinstance(model, PeftModel) and not plain_lora_layers(model), "the adapter is no plain LoRA"),
        ("oneDnn", model.num_parameters() < TINY_PARAMETERS, "it sets up a product for longer than this one takes"),
        ("flashAttention", needs_eager, "the model has attention of its own"),
        ("flashAttention", setting(config, "attn_logit_softcapping"), "attention has a soft cap"),
        ("flashAttention", (setting(config, "head_dim") or 0) > _MAX_FLASH_HEAD_DIM, "the heads are too wide"),
        ("flashAttention", _has_values_of_another_width(config), "values and keys differ in width"),
        ("flashAttention", trains and setting(config, "attention_dropout", "attn_pdrop"), "attention has dropout"),
        ("groupedExperts", not has_routed_experts(model), "it has none"),
        ("linearAttention", not mixers, "it has none"),
        ("compiledLayers", has_experts and not has_routed_experts(model), "its experts are not grouped"),
    ]
    return {optimization: why for optimization, applies, why in rules if applies}


def _mixes_tokens_otherwise(decoder: Any, mixers: list[torch.nn.Module]) -> bool:
    """Whether anything but attention and these mixers, such as Mamba, would carry one row over into the next."""
    kinds = getattr(decoder.config, "layer_types", None) or []
    others = [kind for kind in kinds if kind not in ("full_attention", "sliding_attention")]
    if len(others) != len(mixers) or set(others) - {"linear_attention", "conv"}:
        return True
    convolutions = {part for part in decoder.modules() if isinstance(part, torch.nn.Conv1d)}
    return bool(convolutions - set(map(convolution_of, mixers)))


def _has_values_of_another_width(config: PreTrainedConfig) -> bool:
    return setting(config, "v_head_dim") not in (None, setting(config, "qk_head_dim", "head_dim"))


def _window_only_in_mask(config: PreTrainedConfig, layer: torch.nn.Module) -> bool:
    """A sliding window that only the mask applies, as in Phi-MoE. The parity check's rows are too short to see it."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if not (setting(config, "sliding_window") and "sliding_attention" in layer_types):
        return False
    return "sliding_window" not in inspect.getsource(type(getattr(layer, "self_attn", layer)))


def _unscaled_positions(config: PreTrainedConfig) -> float:
    """Beyond this length, RoPE scaling changes every position, so a prefix is no longer the same in all rows."""
    rope = setting(config, "rope_parameters") or {}
    limits = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": setting(config, "max_position_embeddings"),
    }
    return float(limits.get(rope.get("rope_type", "")) or math.inf)


def _has_dropout(model: LanguageModel) -> bool:
    layers = unwrap(model).get_decoder().modules()
    in_layers = any(layer.p for layer in layers if isinstance(layer, torch.nn.Dropout))
    return in_layers or bool(setting(model.config, "attention_dropout"))
