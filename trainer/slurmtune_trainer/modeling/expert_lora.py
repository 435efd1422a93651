"""LoRA on a mixture's fused experts and their router. Only the pass is ours: weights, names and files are PEFT's.

PEFT adds the update into the whole stack at every pass, in the stack's precision. That keeps a second copy of every
expert for the backward pass, and in bf16 rounds small updates away. Here the adapter acts on each expert's tokens.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad
from torch.nn.utils.stateless import _reparametrize_module

from slurmtune_trainer.modeling.experts import Multiply, is_fused_experts, is_inputs_first, stack_names, take_over

_STRIDE_BYTES = 16  # grouped products take only strides that are a multiple of this


def act_on_activations(model: torch.nn.Module) -> None:
    """Call it after an adapter is added."""
    for experts, siblings in _mixture_blocks(model):
        for wrapper in filter(lambda sibling: isinstance(sibling, ParamWrapper), siblings):
            if wrapper.get_base_layer() is experts:
                _adapt_stacks(wrapper, experts)
            elif _is_of_router(wrapper, experts):
                # Inside the router's hooks, since FSDP gathers one that is kept in fp32 apart from its layer.
                vars(wrapper.base_layer)["forward"] = partial(_route_in_fp32, wrapper)
                vars(wrapper)["forward"] = partial(_without_adapter, wrapper)


def shard_expert_adapters(model: torch.nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """With FSDP. They are nearly all of a mixture's adapter, and grow with the number of experts."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for experts, siblings in _mixture_blocks(model):
        for wrapper in siblings:
            if isinstance(wrapper, ParamWrapper) and wrapper.get_base_layer() is experts:
                fully_shard(wrapper, mesh=mesh, mp_policy=policy, ignored_params={*experts.parameters()})


def _mixture_blocks(model: torch.nn.Module) -> list[tuple[Any, list[Any]]]:
    """Each layer's fused experts, and the modules of their block: their wrapper, the router, any shared expert."""
    return [
        (experts, list(block.children()))
        for block in model.modules()
        if not isinstance(block, ParamWrapper)
        for child in block.children()
        if is_fused_experts(experts := child.get_base_layer() if isinstance(child, ParamWrapper) else child)
    ]


def _is_of_router(wrapper: Any, experts: Any) -> bool:
    """A plain linear layer is left to PEFT, since optimizations replace the forward of those."""
    is_of_own_class = (
        not isinstance(wrapper.base_layer, ParamWrapper) and type(wrapper.base_layer) is not torch.nn.Linear
    )
    return is_of_own_class and len(wrapper.get_param()) == len(experts.down_proj)


def _adapt_stacks(wrapper: Any, experts: Any) -> None:
    take_over(experts)
    while isinstance(wrapper, ParamWrapper):  # PEFT wraps a module once for each weight that has an adapter
        if wrapper.parameter_name in stack_names(experts):
            experts.adapters[wrapper.parameter_name] = partial(_update, wrapper, _local_experts(wrapper))
            vars(wrapper)["forward"] = partial(_without_adapter, wrapper)
        wrapper = wrapper.base_layer


def _local_experts(wrapper: Any) -> slice:
    """Under expert parallelism a rank computes only some."""
    experts, stack = wrapper.get_base_layer(), wrapper.get_param()
    is_spread = isinstance(stack, DTensor) and experts.num_experts < len(stack)
    first = experts.num_experts * stack.device_mesh.get_local_rank("ep") if is_spread else 0
    return slice(first, first + experts.num_experts)


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _without_adapter(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    return wrapper.base_layer(*arguments, **options)


def _update(wrapper: Any, local: slice, rows: Tensor, multiply: Multiply) -> Tensor | None:
    total = None
    for name in _active(wrapper):
        # In PEFT's files A is expert-major, and B rank-major.
        a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))[local].to(rows.dtype)
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts))[..., local].permute(2, 0, 1)
        b = b.to(rows.dtype).contiguous()
        if padding := -a.shape[1] % (_STRIDE_BYTES // rows.element_size()):
            a, b = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
        # PEFT takes a stack for outputs-first unless it says otherwise, and so has Llama 4's factors the other way.
        is_swapped = wrapper._did_swap_in_out_features and is_inputs_first(wrapper.get_base_layer())
        down, up = (b, a) if is_swapped else (a.mT, b.mT)
        update = multiply(multiply(rows, down) * wrapper.scaling[name], up)
        total = update if total is None else total + update
    return total


def _route_in_fp32(wrapper: Any, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
    """A router's matrix is small, so its update is added into a copy, in a precision that keeps it."""
    router = wrapper.base_layer
    if not (active := _active(wrapper)):
        return type(router).forward(router, hidden, *arguments, **options)
    with torch.autocast(hidden.device.type, enabled=False):
        weights = {name: weight.float() for name, weight in router.named_parameters(recurse=False)}
        for name in active:
            update = wrapper.lora_B[name].weight.float() @ wrapper.lora_A[name].weight.float()
            weights[wrapper.parameter_name] = weights[wrapper.parameter_name] + wrapper.scaling[name] * update
        with _reparametrize_module(router, weights):  # as functional_call does, which would run the hooks again
            return type(router).forward(router, hidden.float(), *arguments, **options)
