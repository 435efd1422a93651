"""A sum of matrix products that all accumulate into one output, by torch's own kernels.

It is registered as an operator, so that torch.compile does not turn its in-place additions back into copies, and
selective checkpointing can keep its result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from slurmtune_trainer.engine import onednn

_NAME = "slurmtune::sum_of_products"


def accumulate(lefts: list[Tensor], rights: list[Tensor], bias: Tensor | None, uses_onednn: bool) -> Tensor:
    """Give the thinnest product first: a wide one is bound by arithmetic, so it reads the sum so far for nothing."""
    if uses_onednn:  # which cannot add in place, so the thin product comes last
        output = onednn.matmul(lefts[-1], rights[-1].T, bias)
        for left, right in zip(lefts[1:-1], rights[1:-1], strict=True):
            output += onednn.matmul(left, right.T, None)
        return output.addmm_(lefts[0], rights[0]) if len(lefts) > 1 else output
    output = lefts[0] @ rights[0] if bias is None else torch.addmm(bias, lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        output.addmm_(left, right)
    return output


def _shape_only(lefts: list[Tensor], rights: list[Tensor], *_: object) -> Tensor:
    return lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1])


# torch.library.custom_op would cost the host several times as much for each call.
torch.library.define(_NAME, "(Tensor[] lefts, Tensor[] rights, Tensor? bias, bool uses_onednn) -> Tensor")
torch.library.impl(_NAME, "default", accumulate)
torch.library.register_fake(_NAME, _shape_only)
sum_of_products: Callable[[list[Tensor], list[Tensor], Tensor | None, bool], Tensor] = (
    torch.ops.slurmtune.sum_of_products.default
)
