"""Reaches into the layers of a hybrid model that mix tokens without attention: its mixers.

A mixer has a short causal convolution, and in Qwen3.5 and Qwen3-Next then the gated delta rule. Transformers has no
interface for those two, so their functions in the model's file are replaced by ones that pass the call to the
`Recurrence` that the model was given: `PackRecurrence` in recurrence.py, or the one in kv_cache.py.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from slurmtune_trainer.engine.patches import forwards_replaced
from slurmtune_trainer.modeling.loading import LanguageModel, unwrap

RECURRENCE = "recurrence"  # a keyword of the model's forward, which hands it to every layer
_CONVOLUTION, _DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
_FUNCTIONS_BY_CLASS_SUFFIX = {"GatedDeltaNet": (_CONVOLUTION, _DELTA_RULE), "ShortConv": (_CONVOLUTION,)}


class Step(NamedTuple):
    """One mixer's convolution or delta rule."""

    module: torch.nn.Module
    """What its state is stored under: the Conv1d, or for the delta rule the mixer."""
    reference: Callable[..., Any]
    """Transformers' implementation in plain torch."""


class Recurrence(Protocol):
    def convolve(self, step: Step, hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Tensor:
        """On [batch, channels, tokens]."""

    def delta_rule(self, step: Step, inputs: list[Tensor], normalize: bool) -> Tensor:
        """On the query, key, value, log decay and beta, each [batch, tokens, heads, ...]."""


def mixers_of(model: LanguageModel) -> list[torch.nn.Module]:
    """Those that can be packed. Other kinds, such as Mamba's, are not listed."""
    return [
        part for part in unwrap(model).get_decoder().modules() if _functions_of(type(part)) and convolution_of(part)
    ]


def convolution_of(mixer: torch.nn.Module) -> torch.nn.Conv1d | None:
    found = [part for part in mixer.modules() if isinstance(part, torch.nn.Conv1d)]
    return found[0] if len(found) == 1 else None


def count_steps(mixers: list[torch.nn.Module]) -> int:
    return len(mixers) + sum(map(_has_delta_rule, mixers))


def state_bytes(mixer: Any) -> int:
    """What one sequence needs of this mixer to go on from where it is, in fp32."""
    convolution: Any = convolution_of(mixer)
    matrices = mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim if _has_delta_rule(mixer) else 0
    return int(4 * (convolution.weight.numel() + matrices))


def routed(mixers: list[torch.nn.Module]) -> AbstractContextManager[None]:
    """Inside, a call with no RECURRENCE runs the reference code.

    Transformers would take flash-linear-attention wherever that is installed, also where it fails. The plain path
    would then be nothing to fall back on, and the parity check would compare the kernels with themselves.
    """
    for mixer in mixers:
        namespace = vars(inspect.getmodule(type(mixer)))
        for name in _functions_of(type(mixer)):
            if not hasattr(namespace[name], "is_router"):
                namespace[name] = _router(namespace[name], _convolve if name == _CONVOLUTION else _delta_rule)
    return forwards_replaced({mixer: partial(mixer.forward, mixer=mixer) for mixer in mixers})


def _has_delta_rule(mixer: torch.nn.Module) -> bool:
    return type(mixer).__name__.endswith("GatedDeltaNet")


def _functions_of(kind: type[torch.nn.Module]) -> tuple[str, ...]:
    for suffix, names in _FUNCTIONS_BY_CLASS_SUFFIX.items():
        if kind.__name__.endswith(suffix):
            has_functions = all(hasattr(inspect.getmodule(kind), name) for name in names)
            takes_keywords = inspect.getfullargspec(inspect.unwrap(kind.forward)).varkw
            return names if has_functions and takes_keywords else ()
    return ()


def _router(original: Any, route: Callable[..., Any]) -> Callable[..., Any]:
    """All models of a family share it, so it stays in place, and leaves alone the calls that name no mixer."""
    reference = _reference(original)

    @wraps(reference)
    def router(*arguments: Any, mixer: torch.nn.Module | None = None, **options: Any) -> Any:
        if mixer is None:
            return original(*arguments, **options)
        if (recurrence := options.pop(RECURRENCE, None)) is None:
            return reference(*arguments, **options)
        return route(recurrence, mixer, reference, *arguments, **options)

    # The delta rule loops over chunks of 64 tokens, so a layer with it in its graph would compile for each length.
    uncompiled: Callable[..., Any] = torch.compiler.disable(router)
    vars(uncompiled)["is_router"] = True
    return uncompiled


def _reference(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):  # the package `kernels`, where installed, puts a module around it
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _convolve(
    recurrence: Recurrence,
    mixer: torch.nn.Module,
    reference: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    **options: Any,
) -> Tensor:
    step = Step(convolution_of(mixer) or mixer, reference)
    return recurrence.convolve(step, hidden, weight, bias, options.get("activation"))


def _delta_rule(
    recurrence: Recurrence,
    mixer: torch.nn.Module,
    reference: Any,
    *qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    normalize = options.get("use_qk_l2norm_in_kernel", False)
    return recurrence.delta_rule(Step(mixer, reference), [*qkv, g, beta], normalize), None
