"""The forward pass of a mixture's fused experts: one stack of matrices for each projection, a matrix for each expert.

It takes the place of Transformers' own, which knows no adapter, no 4-bit stack and no autocast. Tokens are sorted by
expert. The plain path then multiplies expert by expert, and the optimization groupedExperts all experts at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, _grouped_mm

Multiply = Callable[[Tensor, Tensor], Tensor]
"""Takes rows that are sorted by expert, and a stack of (experts, inputs, outputs)."""
Projection = Callable[[Tensor, Multiply], Tensor]
"""Takes such rows, and how to multiply them."""
_LOOPED, _GROUPED = "slurmtune_looped", "slurmtune_grouped"
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def is_fused_experts(module: torch.nn.Module) -> bool:
    return _has_interface(module) or type(module).__name__ == "Llama4TextExperts"


def fused_experts(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_fused_experts(module)]


def has_routed_experts(model: torch.nn.Module) -> bool:
    """Whether groupedExperts applies."""
    return any(map(_has_interface, model.modules()))


def stack_names(experts: torch.nn.Module) -> list[str]:
    return [name for name in _STACKS if name in experts._parameters]


def is_inputs_first(experts: torch.nn.Module) -> bool:
    """Whether its stacks are stored as (experts, inputs, outputs), and not as (experts, outputs, inputs)."""
    return bool(getattr(experts, "is_transposed", True))


def take_over(experts: Any) -> None:
    """From now on its forward pass is ours, and heeds two more attributes, both by the name of a stack.

    `adapters` has a Projection to add to the stack's. `quantised` has one to use in its place.
    """
    if "adapters" in vars(experts):
        return
    vars(experts).update(adapters={}, quantised={})
    if _has_interface(experts):
        experts.config = copy(experts.config)  # its own, so that nothing that sets the model's can drop the adapter
        experts.config._experts_implementation_internal = _LOOPED
    else:
        experts.forward = partial(_forward_of_all_tokens, experts)


@contextmanager
def grouped(model: torch.nn.Module) -> Iterator[None]:
    """The optimization groupedExperts."""
    routed = [experts for experts in fused_experts(model) if _has_interface(experts)]
    for experts in routed:
        take_over(experts)
        experts.config._experts_implementation_internal = _GROUPED
    try:
        yield
    finally:
        for experts in routed:
            experts.config._experts_implementation_internal = _LOOPED


def _has_interface(module: torch.nn.Module) -> bool:
    """Transformers' use_experts_implementation sets these."""
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def _forward(product: Callable[..., Tensor], experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` have, for each token, the experts that the router picked and how much each counts."""
    tokens, top_k = chosen.shape
    ids, order = torch.sort(chosen.flatten(), stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts.num_experts, device=ids.device), right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        result = _project(experts, name, rows, lambda left, stack: product(left, stack, ends))
        return result + getattr(experts, f"{name}_bias")[ids].to(result.dtype) if experts.has_bias else result

    rows = hidden.to(_compute_dtype(experts, hidden))[order // top_k]
    if experts.has_gate:
        rows = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)).to(rows.dtype))
    else:
        rows = project("down_proj", experts.act_fn(project("up_proj", rows)).to(rows.dtype))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    with torch.autocast(hidden.device.type, enabled=False):  # or the sum would first copy all of it to fp32
        return (by_token * weights.to(rows.dtype).unsqueeze(-1)).sum(1).to(hidden.dtype)


def _forward_of_all_tokens(experts: Any, hidden: Tensor) -> Tensor:
    """Llama 4 gives every expert all tokens, and those that it did not pick as zeros."""

    def multiply(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.bmm(rows.unflatten(0, (len(stack), -1)), stack).flatten(0, 1)

    rows = hidden.to(_compute_dtype(experts, hidden)).flatten(0, -2)
    gate, up = _project(experts, "gate_up_proj", rows, multiply).chunk(2, dim=-1)
    return _project(experts, "down_proj", experts.act_fn(gate) * up, multiply)


def _project(experts: Any, name: str, rows: Tensor, multiply: Multiply) -> Tensor:
    result: Tensor
    if name in experts.quantised:
        result = experts.quantised[name](rows, multiply)
    else:
        stack = getattr(experts, name).to(rows.dtype)
        result = multiply(rows, stack if is_inputs_first(experts) else stack.mT)
    update = experts.adapters[name](rows, multiply) if name in experts.adapters else None
    return result if update is None else result + update


def _compute_dtype(experts: Any, hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else experts.down_proj.dtype


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _expert_by_expert(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, stack.unbind(), strict=True)])


ExpertsInterface.register(_LOOPED, partial(_forward, _expert_by_expert))
ExpertsInterface.register(_GROUPED, partial(_forward, _grouped_mm))
