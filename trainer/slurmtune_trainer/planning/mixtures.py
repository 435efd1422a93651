"""What prepare settles for a mixture of experts: its balancing loss, its 4 bits, and whether its experts can spread."""

import sys
from typing import Any

from transformers import PreTrainedModel

from slurmtune_api.base import Json
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import Optimization
from slurmtune_trainer.core.records import ModelShape
from slurmtune_trainer.modeling.experts import fused_experts
from slurmtune_trainer.modeling.loading import setting
from slurmtune_trainer.tasks.base import task_for

_BALANCING = "balancingLoss"


def fingerprint_parts(base: PreTrainedModel, recipe: Recipe) -> Json:
    parts: Json = {}
    if recipe.tuning == "qlora" and fused_experts(base):
        parts["quantisedExperts"] = True
    # A small adapter on a few answers hardly moves the routing, and the loss would cost it the shared prefix.
    moves_routing = recipe.trains and (recipe.tuning == "full" or task_for(recipe).row_kind == "blocks")
    if moves_routing and (coefficient := _balancing_coefficient(base)):
        parts[_BALANCING] = coefficient
    return parts


def balancing_of(shape: ModelShape) -> float:
    """The coefficient. From the fingerprint, so a run that an earlier release began goes on as it was."""
    return float(shape.fingerprint_parts.get(_BALANCING, 0))


def ruled_out_by(parts: Json) -> dict[Optimization, str]:
    why = "the balancing loss records every token's routing"
    # Transformers records routers by hooks, which a layer that is already compiled would not run.
    return {"sharedPrefix": why, "lastLayer": why, "compiledLayers": why} if _BALANCING in parts else {}


def spreadable_experts(base: Any) -> int:
    """How many experts a layer has, if Transformers knows how to send tokens to them on other GPUs. Otherwise 0."""
    counts = {len(experts.down_proj) for experts in fused_experts(base)}
    # Gemma 4's plan also splits its dense layers, which works only where all ranks have the same rows.
    dispatches = {*(getattr(base, "ep_plan", None) or {}).values()} == {"ep_dispatch_experts", "grouped_gemm"}
    return counts.pop() if dispatches and len(counts) == 1 else 0


def _balancing_coefficient(base: PreTrainedModel) -> float:
    """Some configs have one that their model never uses, as Llama 4's. DeepSeek-V3 balances by a bias instead."""
    has_loss = hasattr(sys.modules[type(base.get_decoder()).__module__], "load_balancing_loss_func")
    has_experts = any(name.endswith(".experts") for name, _ in base.named_modules())
    return float(setting(base.config, "router_aux_loss_coef") or 0) if has_loss and has_experts else 0
