"""vLLM's options for adapters. What it would refuse with the GPUs held, or ignore in silence, is refused here."""

import json
from pathlib import Path

from safetensors import safe_open

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.hub.model_files import ADAPTER_WEIGHTS
from slurmtune_trainer.serving.catalog import ServedModel

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_UNSUPPORTED = ["use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "alora_invocation_tokens"]
_UNSUPPORTED += ["layer_replication", "use_bdlora", "use_qalora"]
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
# Their experts and routers have the same names in vLLM as in Transformers. Mixtral's, for one, do not.
_MIXTURES = ("qwen3_moe", "qwen3_next", "qwen3_5_moe", "gemma4", "glm4_moe", "deepseek_v3")


def adapter_options(adapters: list[ServedModel], model_type: str) -> list[str]:
    if not adapters:
        return []
    ranks, modules, has_experts, has_tables = [], [], False, False
    for served in adapters:
        ranks.append(_checked_rank(served))
        names = _weight_names(served)
        is_fused = _adapts_fused_experts(served, names, model_type)
        layout = {"is_3d_lora_weight": True} if is_fused else {}
        modules.append({"name": served.name, "path": served.adapter, **layout})
        has_experts |= is_fused
        has_tables |= any(".embed_tokens." in name or ".lm_head." in name for name in names)
    max_rank = min(size for size in _RANKS if size >= max(ranks))
    options = ["--enable-lora", "--max-loras", str(len(adapters)), "--max-lora-rank", str(max_rank)]
    options += ["--enable-lora-embedding-modules"] * has_tables + ["--enable-mixed-moe-lora-format"] * has_experts
    return ["--lora-modules", *map(json.dumps, modules), *options]


def unfit(cause: str) -> InputError:
    return InputError("EngineUnfit", f"{cause}, or set engine to transformers.")


def _cannot_load(served: ServedModel, what: str) -> InputError:
    return unfit(f"vLLM cannot load {served.name}'s adapter, for its {what}. Serve its merged model by path")


def _checked_rank(served: ServedModel) -> int:
    config = json.loads(Path(str(served.adapter), "adapter_config.json").read_bytes())
    if odd := next((field for field in _UNSUPPORTED if config.get(field)), None):
        has_rows = odd == "trainable_token_indices"
        raise _cannot_load(served, f"embeddings of new or untrained tokens ({odd})" if has_rows else odd)
    if config.get("bias", "none") != "none":
        raise _cannot_load(served, "bias")
    if str(config.get("init_lora_weights", True)).lower() not in _PLAIN_INITIALIZATIONS:
        raise _cannot_load(served, "init_lora_weights")
    rank: int = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    if rank > _RANKS[-1]:
        raise _cannot_load(served, f"rank {rank}")
    return rank


def _weight_names(served: ServedModel) -> set[str]:
    with safe_open(Path(str(served.adapter), ADAPTER_WEIGHTS), "numpy") as file:
        return set(file.keys())


def _adapts_fused_experts(served: ServedModel, names: set[str], model_type: str) -> bool:
    """In PEFT's files, experts.base_layer is the adapter of gate_up_proj, and experts is that of down_proj."""
    stacks = [name.removesuffix(".lora_A.weight") for name in names if name.endswith(".experts.lora_A.weight")]
    has_router = any(name.endswith((".mlp.gate.lora_A.weight", ".router.lora_A.weight")) for name in names)
    if (stacks or has_router) and model_type not in _MIXTURES:
        raise _cannot_load(served, f"weights on the experts or the router of a {model_type} model")
    if not all(f"{stack}.base_layer.lora_A.weight" in names for stack in stacks):
        raise _cannot_load(served, "weights on only one of the experts' two matrices")
    return bool(stacks)
