"""A mixer's convolution and delta rule over a packed micro-batch, in which no state passes between sequences.

Each segment (see segments.py) starts from its parent's final state, so a shared prefix is computed once. The state of
the convolution is its last inputs, the tail. With `kernels`, flash-linear-attention takes many segments in one call.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import import_module
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from slurmtune_trainer.engine.attention import as_batch
from slurmtune_trainer.engine.linear_attention import Step
from slurmtune_trainer.engine.packing import IntArray, Pack
from slurmtune_trainer.engine.segments import ROOT, Segments
from slurmtune_trainer.modeling.device import to_device

StateCallback = Callable[[torch.nn.Module, Tensor], None]  # is given each step's module, and each request's final state
_CHUNK_TOKENS = 64
_KERNEL_ACTIVATIONS = (None, "silu", "swish")  # the kernel ignores any other


@cache
def library() -> tuple[Any, Any]:
    """flash-linear-attention's convolution and delta rule. They need Triton, so they are imported at first use."""
    convolution = import_module("fla.modules.causal_conv1d").causal_conv1d
    return convolution, import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


class PackRecurrence:
    def __init__(
        self,
        pack: Pack,
        prefix_states: Mapping[torch.nn.Module, tuple[Tensor, ...]],
        state_callback: StateCallback | None,
        *,
        kernels: bool,
    ) -> None:
        self._segments, self._prefix_states = Segments(pack), prefix_states
        self._callback, self._kernels = state_callback, kernels
        self._waves = self._segments.waves() if kernels else [[one] for one in range(len(self._segments.lengths))]
        self._on_device: dict[tuple[object, ...], Any] = {}  # indices are made once, for all layers
        self.reached: set[torch.nn.Module] = set()

    def convolve(self, step: Step, hidden: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Tensor:
        self.reached.add(step.module)
        tokens, lengths, width = hidden.squeeze(0).T, self._segments.lengths, weight.shape[1]
        root = self._root(step)
        root = tokens.new_zeros(width, tokens.shape[1]) if root is None else root[0].to(tokens.dtype)
        tails = self._tails(tokens, root, self._segments.predecessors)
        if self._callback:
            self._callback(step.module, self._tails(tokens, root, self._segments.request_ends))
        if self._kernels and activation in _KERNEL_ACTIVATIONS:
            options = self._cu_seqlens(lengths, hidden.device) | {"initial_state": tails.transpose(1, 2)}
            output: Tensor = library()[0](tokens[None].contiguous(), weight, bias, activation=activation, **options)[0]
            return as_batch(output.squeeze(0)).mT
        pieces = list(chain.from_iterable(zip(tails, tokens.split(lengths), strict=True)))
        output = step.reference(torch.cat(pieces).T[None], weight, bias, activation=activation)
        return as_batch(torch.cat(output.squeeze(0).T.split(list(map(len, pieces)))[1::2])).mT

    def delta_rule(self, step: Step, inputs: list[Tensor], normalize: bool) -> Tensor:
        self.reached.add(step.module)
        segments = self._segments
        outputs: dict[int, Tensor] = {}
        states = {} if (root := self._root(step)) is None else {ROOT: root}
        pieces = [tensor.split(segments.lengths, dim=1) for tensor in inputs]
        for wave in self._waves:
            lengths = [segments.lengths[one] for one in wave]
            given = [_joined([tensor[one] for one in wave]) for tensor in pieces]
            is_continued = bool(self._callback) or not set(wave).isdisjoint(segments.parents)
            output, final = self._delta_rule_for(step, lengths, given[0].device)(
                *given,
                initial_state=_stacked([states.get(segments.parents[one]) for one in wave]),
                output_final_state=is_continued,
                use_qk_l2norm_in_kernel=normalize,
            )
            outputs.update(zip(wave, output.split(lengths, dim=1), strict=True))
            if is_continued:
                states.update(zip(wave, final.split(1), strict=True))
        if self._callback:
            self._callback(step.module, torch.cat([states[one] for one in segments.last_of_requests]))
        return as_batch(_joined([outputs[one] for one in sorted(outputs)]).squeeze(0))

    def _delta_rule_for(self, step: Step, lengths: list[int], device: torch.device) -> Callable[..., Any]:
        if self._kernels:
            return partial(library()[1], **self._cu_seqlens(lengths, device))
        (length,) = lengths
        even_chunks = partial(step.reference, chunk_size=math.ceil(length / math.ceil(length / _CHUNK_TOKENS)))
        # Recomputed for backward, as the kernel does. It would keep more in fp32 than the rest of its layer.
        return partial(checkpoint, even_chunks, use_reentrant=False, preserve_rng_state=False)

    def _root(self, step: Step) -> Tensor | None:
        return self._prefix_states[step.module][0] if self._prefix_states else None

    def _tails(self, tokens: Tensor, root: Tensor, last_tokens: IntArray) -> Tensor:
        """The inputs that end with each of these tokens, as [len(last_tokens), width, channels]."""
        if (key := (last_tokens.tobytes(), len(root), tokens.device)) not in self._on_device:
            windows = self._segments.windows(last_tokens, len(root)).ravel()
            inside = windows >= 0
            order = numpy.where(inside, len(root) + inside.cumsum() - 1, len(root) + windows)
            self._on_device[key] = to_device(windows[inside], tokens.device), to_device(order, tokens.device)
        picked, order = self._on_device[key]
        return torch.cat([root, tokens.index_select(0, picked)]).index_select(0, order).view(-1, *root.shape)

    def _cu_seqlens(self, lengths: list[int], device: torch.device) -> dict[str, Tensor]:
        """With a copy on the host, the library need not wait for the GPU. It caches by these tensors' identity."""
        if (key := (*lengths, device)) not in self._on_device:
            starts = numpy.cumsum([0, *lengths])
            self._on_device[key] = {"cu_seqlens": to_device(starts, device), "cu_seqlens_cpu": torch.from_numpy(starts)}
        return dict(self._on_device[key])


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces, dim=1) if len(pieces) > 1 else pieces[0]


def _stacked(states: list[Tensor | None]) -> Tensor | None:
    """None stands for zeros."""
    if (known := next((state for state in states if state is not None), None)) is None:
        return None
    zeros = known.new_zeros(()).expand_as(known)
    return torch.cat([zeros if state is None else state for state in states]) if len(states) > 1 else known
