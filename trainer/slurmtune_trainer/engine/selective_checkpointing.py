"""Selective gradient checkpointing: attention and the wide matrix products are kept, and the rest is recomputed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

_ATTENTION = ("self_attn", "attn", "attention")
# Not the experts' grouped products, whose outputs are the bulk of what a mixture keeps.
_KEPT = ("slurmtune::sum_of_products", "_c10d_functional::all_to_all_single")
# The place of each one's left matrix. These are the default overloads: compiled code calls `mm.out`, on reused buffers.
_PRODUCTS = {"aten::mm": 0, "aten::addmm": 1, "mkldnn::_linear_pointwise": 0}
_MIN_TERMS = 512  # in each sum of a product. One with fewer, such as an adapter's, is cheap to repeat


def parts_of(layer: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """All of a layer but its attention, which is costly to repeat and keeps little.

    They are checkpointed one by one, and so within a compiled layer: torch.compile traces no checkpoint that has the
    attention's graph break in it, and a checkpoint around compiled code cannot keep that code's products.
    """
    for name, part in layer.named_children():
        if name in _ATTENTION:
            yield from (norm for name, norm in part.named_children() if name.endswith("norm"))
        else:
            yield part


def checkpointed(forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=_contexts, **options)


def _contexts() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    keeping, reusing = create_selective_checkpoint_contexts(_policy)
    return keeping, _UnlessMutated(reusing)


def _policy(_: object, operator: Any, *arguments: Any, **__: object) -> CheckpointPolicy:
    name = operator.name()
    is_kept = arguments[_PRODUCTS[name]].shape[-1] >= _MIN_TERMS if name in _PRODUCTS else name in _KEPT
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


class _UnlessMutated(TorchDispatchMode):
    """Recomputes a kept result that the model has since changed in place, where torch would raise."""

    def __init__(self, reusing: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reusing = reusing

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            # Other operators need not recur as in the forward pass: FSDP may have gathered the weights by now.
            if func.name() in _KEPT or func.name() in _PRODUCTS:
                return self._reusing.__torch_dispatch__(func, types, args, kwargs)
        except RuntimeError as error:
            if "has been mutated" not in str(error):
                raise
        return func(*args, **kwargs or {})
