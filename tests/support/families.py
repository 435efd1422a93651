"""Model families as tiny random checkpoints, in the class and the storage format that each is published in."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from support.tiny import SIZES, make_tokenizer


class Family(NamedTuple):
    model_type: str
    template: str
    eos: str = "<|im_end|>"
    text: dict | None = None
    """Sizes of the language model. None drops one that the family does not have."""
    towers: dict | None = None
    storage: str | None = None


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 16}
_GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_PER_LAYER = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
_PER_LAYER |= {"vocab_size_per_layer_input": 600, "sliding_window": 16, "layer_types": _WINDOW["layer_types"] * 2}
_NEMOTRON = {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": None, "n_groups": 1}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 16}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 0}
_NO_ATTENTION = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size"])

_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _VIT | {"image_size": 28, "patch_size": 14}
_QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER = {"vision_config": _QWEN_VIT | {"patch_size": 4, "num_position_embeddings": 16}}
_GEMMA4_TOWERS = {
    "vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
}
_LLAMA4_TOWER = {"vision_config": _PATCHES | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 16)}
_LLAMA4_TOWER["vision_config"]["projector_output_dim"] = 16
_MISTRAL_TOWER = {"vision_config": _PATCHES | {"head_dim": 8}, "tie_word_embeddings": False}

FAMILIES = {
    "Llama 3": Family("llama", "llama3_1", "<|eot_id|>"),
    "Llama 4": Family(
        "llama4",
        "llama3_2",
        "<|eot_id|>",
        _LOCAL | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0]},
        _LLAMA4_TOWER,
    ),
    "Qwen2.5": Family("qwen2", "qwen2_5"),
    "Qwen3": Family("qwen3", "qwen3"),
    "Qwen3 MoE": Family("qwen3_moe", "qwen3", text=_EXPERTS),
    "Qwen3 MoE in FP8": Family("qwen3_moe", "qwen3", text=_EXPERTS, storage="fp8"),
    "Qwen3-Next": Family("qwen3_next", "qwen3_instruct_2507", text=_DELTA | _SHARED),
    "Qwen3.5": Family("qwen3_5", "qwen3_5_nothink", text=_DELTA | {"rope_parameters": _MROPE}, towers=_QWEN_TOWER),
    "Qwen3.5 MoE": Family(
        "qwen3_5_moe", "qwen3_5_think", text=_DELTA | _SHARED | {"rope_parameters": _MROPE}, towers=_QWEN_TOWER
    ),
    "gpt-oss": Family("gpt_oss", "gptoss", "<|return|>", _LOCAL | _WINDOW),
    "gpt-oss in MXFP4": Family("gpt_oss", "gptoss", "<|return|>", _LOCAL | _WINDOW, storage="mxfp4"),
    "Gemma 2": Family("gemma2", "gemma", "</s>"),
    "Gemma 3": Family("gemma3", "gemma3", "</s>", _WINDOW, {"vision_config": _PATCHES, "mm_tokens_per_image": 4}),
    "Gemma 3n": Family("gemma3n_text", "gemma3", "</s>", _PER_LAYER | {"laurel_rank": 4}, storage="gemma3n"),
    "Gemma 4": Family("gemma4", "gemma4", "</s>", _PER_LAYER | {"global_head_dim": 16}, _GEMMA4_TOWERS),
    "Gemma 4 MoE": Family(
        "gemma4",
        "gemma4",
        "</s>",
        _WINDOW
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "global_head_dim": 16},
        _GEMMA4_TOWERS,
    ),
    "Mistral": Family("mistral", "mistral", "</s>"),
    "Mistral 3": Family("mistral3", "mistral_medium_3_5", "</s>", {"model_type": "ministral3"}, _MISTRAL_TOWER),
    "Mistral 3 in FP8": Family(
        "mistral3", "mistral_medium_3_5", "</s>", {"model_type": "ministral3"}, _MISTRAL_TOWER, "fp8"
    ),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        "deepseekv3",
        "<｜end▁of▁sentence｜>",  # noqa: RUF001
        _GROUPED | _LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    ),
    "GLM-4 MoE": Family("glm4_moe", "glm4moe", "<|endoftext|>", _GROUPED),
    "Nemotron-H": Family(
        "nemotron_h", "nemotron_3_nano", text=_GROUPED | _NEMOTRON | {"moe_shared_expert_intermediate_size": 16}
    ),
    "LFM2": Family("lfm2", "lfm2", text={"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "Olmo 3": Family("olmo3", "olmo3_instruct", "<|endoftext|>", _WINDOW),
    "SmolLM3": Family("smollm3", "qwen3", text={"no_rope_layer_interval": 2}),
    "Phi-3": Family("phi3", "phi3", "<|endoftext|>"),
    "Falcon-H1": Family("falcon_h1", "qwen2_5", text=_MAMBA2 | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5}),
    "Granite 4 hybrid": Family(
        "granitemoehybrid",
        "qwen2_5",
        text=_MAMBA2 | _LOCAL | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "Jamba": Family("jamba", "qwen2_5", text=_JAMBA | {"num_experts": 4, "mamba_d_state": 4}),
    "Mamba": Family("mamba", "smollm2", text=_NO_ATTENTION | {"state_size": 4}),
    "GPT-2": Family("gpt2", "smollm2", text={"max_position_embeddings": 2048}),
}
_SPECIAL_TOKEN = r"<[|｜][^<>\s'{}]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001


def make_family(folder, name):
    family = FAMILIES[name]
    tokenizer = make_tokenizer(family.template, family.eos)
    tokenizer.add_tokens(sorted(set(re.findall(_SPECIAL_TOKEN, tokenizer.chat_template))), special_tokens=True)
    dropped = {key for key, value in (family.text or {}).items() if value is None}
    text = SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    text = {key: value for key, value in (text | (family.text or {})).items() if key not in dropped}
    config = AutoConfig.for_model(family.model_type, **{"text_config": text} | family.towers if family.towers else text)
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM
    auto.from_config(config, dtype=torch.bfloat16 if family.storage in ("fp8", "mxfp4") else None).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    if family.storage:
        weights, settings = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        settings = _STORAGE[family.storage](weights, settings)
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(settings))
    return folder


def is_tower(name):
    return any(part in name for part in ("vision", "visual", "audio", "projector"))


def _in_fp8(weights, settings, block=8):
    for name in [name for name in weights if name.endswith("_proj.weight") and not is_tower(name)]:
        blocks = weights[name].float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).to(torch.float8_e4m3fn).reshape(weights[name].shape)
        weights[f"{name}_scale_inv"] = scales.squeeze((1, 3))
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [block, block]}
    return settings | {"quantization_config": fp8}


def _in_mxfp4(weights, settings):
    """Any bytes are valid blocks: each holds 32 numbers of 4 bits, which share a power of two."""
    for name in [name for name in weights if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(122, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    del settings["dtype"]  # as published
    return settings | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": plain}}


def _as_gemma3n(weights, settings):
    """The published layout. Only timm can build its vision tower, so one tensor stands for that."""
    for name in list(weights):
        if name.endswith("correct_output_scale"):
            weights[name].fill_(1)  # its initial zeros would hide the layers behind it
        weights[name.replace("model.", "model.language_model.", 1)] = weights.pop(name)
    weights["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.ones(4, 3, 3, 3)
    whole = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "dtype": settings["dtype"]}
    return whole | {"text_config": settings, "vision_config": {"model_type": "gemma3n_vision"}}


_STORAGE = {"fp8": _in_fp8, "mxfp4": _in_mxfp4, "gemma3n": _as_gemma3n}
