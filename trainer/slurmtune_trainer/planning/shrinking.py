"""Shrinks a model's config to a size that a CPU trains in an instant, and keeps every kind of layer.

It goes by the names that configs commonly use, so it can get a family wrong. trial_step.py allows for that.
"""

import math
import re
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from slurmtune_trainer.modeling.loading import layers_of, setting

VOCABULARY = 256
_CEILINGS = {
    r"vocab_size.*": VOCABULARY,
    r".*(intermediate|ffn|mlp)(_hidden)?_(size|dim).*|.*ff_dim|d_ff|n_inner|block_multiple_of": 64,
    r".*_rank|hidden_size_per_layer_input|moe_latent_size": 32,
    r".*(state_size|d_state)|(mamba_)?chunk_size": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r".*experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|n_group": 2,
    r"topk_group|.*n_groups": 1,
}
_HEAD_COUNT = r"(?!.*(key_value|kv)).*(num|n)_(\w+_)?heads?"
_SCALED_WITH_HEADS = rf"{_HEAD_COUNT}|hidden_size|mamba_d_ssm"
_ALIGNMENT = 8  # of the hidden size, for grouped matrix products


def layers_for_every_kind(model: PreTrainedModel) -> int:
    """How many of the first layers hold one of each kind."""
    first_of_kind: dict[object, int] = {}
    types = getattr(model.config.get_text_config(), "layer_types", None) or []
    for index, layer in enumerate(layers_of(model)):
        names = frozenset(re.sub(r"\d+", "", name) for name, _ in layer.named_parameters())
        first_of_kind.setdefault((names, *types[index : index + 1]), index)
    return min(max(*first_of_kind.values(), 1, 1) + 1, setting(model.config, "num_hidden_layers"))


def shrunk(config: PreTrainedConfig, layers: int) -> PreTrainedConfig:
    """Towers keep their size, since text never touches their weights."""
    text = config.get_text_config()
    values, common_name = text.to_dict(), {own: common for common, own in text.attribute_map.items()}
    names = {key: common_name.get(key, key) for key in values}
    names |= {key: key for key in values if re.fullmatch(_SCALED_WITH_HEADS, key)}
    hidden, all_layers = setting(text, "hidden_size"), setting(text, "num_hidden_layers")
    # Dividing the hidden size and all head counts by one factor keeps each head's width, on which RoPE depends.
    scaled = [key for key, name in names.items() if re.fullmatch(_SCALED_WITH_HEADS, name) and type(values[key]) is int]
    factor = math.gcd(hidden // _ALIGNMENT, *(values[key] for key in scaled))
    factor = max(factor, hidden // 64) if len(scaled) == 1 and not hidden % 64 else factor  # no heads to keep
    heads = setting(text, "num_attention_heads") or factor

    def shrink(name: str, value: Any) -> Any:
        if name == "per_layer_config" and value:
            kept = {index: own for index, own in value.items() if int(index) < layers}
            return {index: {key: shrink(key, one) for key, one in own.items()} for index, own in kept.items()}
        if isinstance(value, list):
            if len(value) == all_layers:
                value = value[:layers]
            return [shrink(name, item) for item in value]
        if type(value) is not int:
            return value
        if name == "num_hidden_layers":
            return layers
        if name == "num_kv_shared_layers":
            return max(value - (all_layers - layers), 0)
        if name.endswith("token_id"):
            return value % VOCABULARY
        if re.fullmatch(_SCALED_WITH_HEADS, name):
            return value // factor
        if re.fullmatch(r".*(key_value|kv)_heads", name):
            return math.gcd(value, heads // factor) if value else value
        return min([value, *(ceiling for pattern, ceiling in _CEILINGS.items() if re.fullmatch(pattern, name))])

    small = type(text).from_dict({key: shrink(names[key], value) for key, value in values.items()})
    if text is config:
        return small
    whole = type(config).from_dict(config.to_dict())
    setattr(whole, next(key for key, value in vars(config).items() if value is text), small)
    return whole
