"""Which optimizations a model's architecture rules out, and why. It needs no weights."""

import inspect
import math

import torch
from peft import PeftModel
from transformers import PreTrainedConfig

from slurmtune_api.results import Optimization
from slurmtune_trainer.engine.fused_lora import plain_lora_layers
from slurmtune_trainer.modeling.loading import TINY_PARAMETERS, LanguageModel, layers_of, setting, unwrap

_MAX_FLASH_HEAD_DIM = 256


def find_unsupported(model: LanguageModel, *, trains: bool, longest: float = math.inf) -> dict[Optimization, str]:
    decoder, layers = unwrap(model).get_decoder(), layers_of(model)
    config = decoder.config
    layer_types = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    # A model that can use flash attention tells the attention function all that its mask would have said.
    has_interface = layers and all(
        getattr(decoder, f"_supports_{kind}", False) for kind in ("attention_backend", "flash_attn")
    )
    convolves = any(isinstance(part, torch.nn.Conv1d) for part in decoder.modules())
    has_dropout = trains and _has_dropout(model)
    rules: list[tuple[Optimization, object, str]] = [
        ("packing", not has_interface, "the model's attention cannot be replaced"),
        ("packing", layer_types or convolves, "some layers are no plain attention"),
        ("packing", layers and _window_only_in_mask(config, layers[0]), "the model keeps its window in its mask"),
        ("sharedPrefix", longest > _unscaled_positions(config), "positions are scaled by a row's length"),
        ("sharedPrefix", has_dropout, "each row draws its own dropout"),
        ("lastLayer", not (layers and hasattr(layers[-1], "mlp")), "the last layer has no separate MLP"),
        ("fusedLora", isinstance(model, PeftModel) and not plain_lora_layers(model), "the adapter is no plain LoRA"),
        ("oneDnn", model.num_parameters() < TINY_PARAMETERS, "it sets up a product for longer than this one takes"),
        ("flashAttention", config._attn_implementation == "eager", "attention has a soft cap or sinks"),
        ("flashAttention", setting(config, "attn_logit_softcapping"), "attention has a soft cap or sinks"),
        ("flashAttention", (setting(config, "head_dim") or 0) > _MAX_FLASH_HEAD_DIM, "the heads are too wide"),
        ("flashAttention", trains and setting(config, "attention_dropout", "attn_pdrop"), "attention has dropout"),
        ("compiledLayers", any(name.endswith("experts") for name, _ in decoder.named_modules()), "it has experts"),
    ]
    return {optimization: why for optimization, applies, why in rules if applies}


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
