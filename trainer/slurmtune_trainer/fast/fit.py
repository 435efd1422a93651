"""Which savings a model's structure rules out, and why. It needs no weights."""

import inspect
import math

import torch
from peft import PeftModel
from transformers import PreTrainedConfig

from slurmtune_api.results import Saving
from slurmtune_trainer.fast.lora import plain_lora_layers
from slurmtune_trainer.fast.patches import bare, layers_of
from slurmtune_trainer.models import TINY_PARAMETERS, LanguageModel, setting

_WIDEST_FLASH_HEAD, _MOST_FOLDED = 256, 10**9


def misfits(model: LanguageModel, *, trains: bool, longest: float = math.inf) -> dict[Saving, str]:
    decoder, layers = bare(model).get_decoder(), layers_of(model)
    config = decoder.config
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    # A model that can use flash attention tells the attention function all that its mask would have said.
    has_interface = layers and all(
        getattr(decoder, f"_supports_{kind}", False) for kind in ("attention_backend", "flash_attn")
    )
    convolves = any(isinstance(part, torch.nn.Conv1d) for part in decoder.modules())
    drops = trains and _has_dropout(model)
    rules: list[tuple[Saving, object, str]] = [
        ("packing", not has_interface, "the model's attention cannot be replaced"),
        ("packing", kinds or convolves, "some layers are no plain attention"),
        ("packing", layers and _hides_its_window(config, layers[0]), "the model keeps its window in its mask"),
        ("sharedPrefix", longest > _unscaled_positions(config), "positions are scaled by a row's length"),
        ("sharedPrefix", drops, "each row draws its own dropout"),
        ("lastLayer", not (layers and hasattr(layers[-1], "mlp")), "the last layer has no separate MLP"),
        ("fusedLora", isinstance(model, PeftModel) and not plain_lora_layers(model), "the adapter is no plain LoRA"),
        ("foldedLora", drops, "dropout comes between the input and the adapter"),
        ("foldedLora", model.num_parameters() > _MOST_FOLDED, "a second copy of the weights is too large"),
        ("foldedLora", getattr(bare(model), "is_quantized", False), "the weights are quantised"),
        ("oneDnn", model.num_parameters() < TINY_PARAMETERS, "it sets up a product for longer than this one takes"),
        ("flashAttention", config._attn_implementation == "eager", "attention has a soft cap or sinks"),
        ("flashAttention", setting(config, "attn_logit_softcapping"), "attention has a soft cap or sinks"),
        ("flashAttention", (setting(config, "head_dim") or 0) > _WIDEST_FLASH_HEAD, "the heads are too wide"),
        ("flashAttention", trains and setting(config, "attention_dropout", "attn_pdrop"), "attention has dropout"),
        ("compiledLayers", any(name.endswith("experts") for name, _ in decoder.named_modules()), "it has experts"),
    ]
    return {saving: why for saving, holds, why in rules if holds}


def _hides_its_window(config: PreTrainedConfig, layer: torch.nn.Module) -> bool:
    """As Phi-MoE does. The proof's rows are shorter than any real window."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if not (setting(config, "sliding_window") and "sliding_attention" in kinds):
        return False
    return "sliding_window" not in inspect.getsource(type(getattr(layer, "self_attn", layer)))


def _unscaled_positions(config: PreTrainedConfig) -> float:
    """Beyond this, every position's rotation changes, so a prefix is no longer the same in all rows."""
    rope = setting(config, "rope_parameters") or {}
    limits = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": setting(config, "max_position_embeddings"),
    }
    return float(limits.get(rope.get("rope_type", "")) or math.inf)


def _has_dropout(model: LanguageModel) -> bool:
    layers = bare(model).get_decoder().modules()
    in_layers = any(layer.p for layer in layers if isinstance(layer, torch.nn.Dropout))
    return in_layers or bool(setting(model.config, "attention_dropout"))
