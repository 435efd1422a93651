"""The start that all of a step's rows share: one forward pass before the micro-batches, one backward after them."""

import torch
from torch import Tensor

from slurmtune_trainer.fast.attention import KeysAndValues


class Stem:
    def __init__(self, length: int = 0) -> None:
        self.length = length
        self.leaves: KeysAndValues = {}
        """Micro-batches attend to these, and add up their gradients there."""
        self._computed: KeysAndValues = {}

    def keep(self, module: torch.nn.Module, key: Tensor, value: Tensor) -> None:
        if module not in self._computed:  # a layer that is recomputed comes again
            self._computed[module] = key, value
            self.leaves[module] = _leaf(key), _leaf(value)

    def backward(self) -> None:
        pairs = [pair for module, own in self._computed.items() for pair in zip(own, self.leaves[module], strict=True)]
        if reached := [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in pairs if leaf.grad is not None]:
            torch.autograd.backward(*zip(*reached, strict=True))  # type: ignore[arg-type]


def _leaf(tensor: Tensor) -> Tensor:
    # In fp32, since a sum over many micro-batches loses its small terms in bf16.
    return tensor.detach().float().requires_grad_() if tensor.requires_grad else tensor
