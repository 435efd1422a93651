"""Attention over a packed micro-batch, in which each sequence attends only to its own tokens and its shared prefix.

It plugs into Transformers' AttentionInterface. In place of a mask, a call of the model takes attention metadata, whose
`attend` every layer calls: `PackMetadata` here, or the one for decoding in kv_cache.py.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from slurmtune_trainer.engine.flash import WithSinks
from slurmtune_trainer.engine.packing import IntArray, Pack
from slurmtune_trainer.modeling.device import precision, to_device
from slurmtune_trainer.modeling.loading import LanguageModel, unwrap

ATTENTION_METADATA = "attention_metadata"  # a keyword of the model's forward, which hands it to every layer
_REGISTERED_NAMES = {"sdpa": "slurmtune_sdpa", "eager": "slurmtune_eager"}
# torch 2.11 has no such switch, and always allows it.
_GROUPED_QUERIES: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
KvByLayer = dict[torch.nn.Module, tuple[Tensor, ...]]  # keys and values, or a hybrid's state (see recurrence.py)
KvCallback = Callable[[torch.nn.Module, Tensor, Tensor], None]  # is given each attention layer, its keys and its values


@dataclass(frozen=True)
class LayerAttention:
    """One layer's original attention, SDPA or eager, on tensors of [batch, heads, tokens, head_dim]."""

    module: torch.nn.Module
    is_eager: bool
    options: dict[str, Any]

    @property
    def window(self) -> int | None:
        return self.options.get("sliding_window")

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, distances: Tensor | None) -> Tensor:
        """`distances` is each query's position minus each key's, and makes the mask. None means plain causal."""
        mask = None if distances is None else self.mask(distances, query.dtype)
        if query.shape[2] == 1 and mask is not None and not self.is_eager:
            return self.by_key_head(query, key, value, mask)
        modeling_file: Any = inspect.getmodule(type(self.module))
        attend = modeling_file.eager_attention_forward if self.is_eager else sdpa_attention_forward
        output: Tensor = attend(self.module, query, key, value, mask, **self.options)[0]
        return output

    def mask(self, distances: Tensor, dtype: torch.dtype) -> Tensor:
        masked = (distances < 0) | (distances >= self.window) if self.window else distances < 0
        return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)

    def by_key_head(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """Decoding with GQA: a group's query heads go as tokens of one head, or Transformers would repeat the keys."""
        grouped, scale = query.reshape(*key.shape[:2], -1, query.shape[-1]), self.options.get("scaling")
        attended = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
        return attended.reshape(*query.shape[:3], -1).transpose(1, 2)


@contextmanager
def custom_attention(model: LanguageModel) -> Iterator[None]:
    """Inside, every call of the model must pass ATTENTION_METADATA."""
    decoder = unwrap(model).get_decoder()
    original = decoder.config._attn_implementation
    decoder.set_attn_implementation(_REGISTERED_NAMES[original])
    try:
        yield
    finally:
        decoder.set_attn_implementation(original)


def _interface(is_eager: bool) -> Callable[..., tuple[Tensor, None]]:
    def attend(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        options.pop("attention_mask", None)
        metadata = options.pop(ATTENTION_METADATA)
        return metadata.attend(LayerAttention(module, is_eager, options), query, key, value), None

    # Its shapes depend on the data, which would make a compiled layer recompile at every step.
    uncompiled: Callable[..., tuple[Tensor, None]] = torch.compiler.disable(attend)
    return uncompiled


for _original, _name in _REGISTERED_NAMES.items():
    AttentionInterface.register(_name, _interface(_original == "eager"))


class VarlenIndices:
    """Gathers a pack's queries and keys into separate sequences, as varlen flash attention takes them.

    Shared keys are repeated for each sequence. A sequence's queries are its last `query_lengths` tokens.
    """

    def __init__(self, pack: Pack, query_lengths: list[int], device: torch.device) -> None:
        sequences = [(path, length) for path, length in zip(pack.kv_indices, query_lengths, strict=True) if length]
        self.query_lengths = [length for _, length in sequences]
        self.key_lengths = [len(path) for path, _ in sequences]
        queries = numpy.concatenate([path[-length:] for path, length in sequences]) - pack.prefix_length
        self.queries = _unless_identity(queries, len(pack.tokens), device)
        keys = numpy.concatenate([path for path, _ in sequences])
        self.keys = _unless_identity(keys, pack.prefix_length + len(pack.tokens), device)
        starts = numpy.cumsum([[0, *self.query_lengths], [0, *self.key_lengths]], axis=1, dtype=numpy.int32)
        self.cu_seqlens_q, self.cu_seqlens_k = (to_device(row, device) for row in starts)


@dataclass(frozen=True)
class PackMetadata:
    pack: Pack
    varlen: VarlenIndices
    prefix_kv: KvByLayer
    kv_callback: KvCallback | None
    flash: bool

    def for_last_layer(self) -> "PackMetadata":
        """Keeps only each sequence's queries from its first logit index on."""
        pack, logit_indices = self.pack, numpy.append(numpy.sort(self.pack.logit_indices), len(self.pack.tokens))
        ends = numpy.cumsum(pack.query_lengths)
        counts = numpy.maximum(ends - logit_indices[numpy.searchsorted(logit_indices, ends - pack.query_lengths)], 0)
        return replace(self, varlen=VarlenIndices(pack, counts.tolist(), self.varlen.cu_seqlens_k.device))

    def attend(self, attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype, varlen = precision(query.device), self.varlen
        query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
        if self.prefix_kv:
            prefix_key, prefix_value = self.prefix_kv[attention.module]
            key, value = torch.cat([prefix_key.to(dtype), key]), torch.cat([prefix_value.to(dtype), value])
        if self.kv_callback:
            self.kv_callback(attention.module, key, value)
        gathered = _select(query, varlen.queries), _select(key, varlen.keys), _select(value, varlen.keys)
        output = (_flash if self.flash else _one_by_one)(attention, *gathered, varlen)
        if varlen.queries is not None:  # back into the pack's order, with zeros for the queries left out
            zeros = output.new_zeros(len(query), *output.shape[1:])
            output = zeros.index_copy_(0, varlen.queries.to(output.device), output)
        return as_batch(output)


def as_batch(tokens: Tensor) -> Tensor:
    """A batch of one, which is no view: torch.compile would compile what follows again for each kind of base."""
    batch: Tensor = torch.ops.aten._unsafe_view(tokens.contiguous(), (1, *tokens.shape))
    return batch


def _flash(attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenIndices) -> Tensor:
    cu_seqlens = varlen.cu_seqlens_q.to(query.device), varlen.cu_seqlens_k.to(query.device)
    max_seqlens = max(varlen.query_lengths), max(varlen.key_lengths)
    window = (attention.window - 1 if attention.window else -1, 0)
    options: Any = {"scale": attention.options.get("scaling"), "window_size": window, **_GROUPED_QUERIES}
    arguments = query, key, value, *cu_seqlens, *max_seqlens
    if (sinks := attention.options.get("s_aux")) is None:
        output = varlen_attn(*arguments, **options)
    else:
        output = WithSinks.apply(varlen_attn, options, sinks, *arguments)  # type: ignore[no-untyped-call]
    assert isinstance(output, Tensor)
    return output


def _one_by_one(attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor, varlen: VarlenIndices) -> Tensor:
    queries = query.split(varlen.query_lengths)
    keys, values = key.split(varlen.key_lengths), value.split(varlen.key_lengths)
    outputs = [_one_sequence(attention, *qkv) for qkv in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _one_sequence(attention: LayerAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    context, distances = len(key) - len(query), None  # the context is the keys before the first query
    if attention.is_eager or context > len(query) or len(key) > (attention.window or len(key)):
        positions = torch.arange(len(key), device=key.device)
        context, distances = 0, (positions[context:, None] - positions)[None, None]
    elif context:
        # The causal kernel needs as many queries as keys. It skips half the work, so padding costs less than a mask.
        query = pad(query, (0, 0, 0, 0, context, 0))
    query, key, value = (part.transpose(0, 1).unsqueeze(0) for part in (query, key, value))
    output = attention(query, key, value, distances).squeeze(0)
    return output[context:] if context else output


def _unless_identity(indexes: IntArray, count: int, device: torch.device) -> Tensor | None:
    return None if numpy.array_equal(indexes, numpy.arange(count)) else to_device(indexes, device)


def _select(tensor: Tensor, indexes: Tensor | None) -> Tensor:
    return tensor if indexes is None else tensor.index_select(0, indexes.to(tensor.device))


class HoistedPrefix:
    """The keys and values of a hoisted prefix (see packing.py): a KV cache that gradients flow through.

    Micro-batches attend to detached copies, `leaves`, where their gradients add up. `backward` then takes the sum
    through the prefix's graph, once.
    """

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self.leaves: KvByLayer = {}
        self._computed: KvByLayer = {}

    def store(self, module: torch.nn.Module, *tensors: Tensor) -> None:
        if module not in self._computed:  # gradient checkpointing runs a layer a second time
            self._computed[module] = tensors
            self.leaves[module] = tuple(map(_leaf, tensors))

    def backward(self) -> None:
        """It also lets go of the keys and values, to make room for the next prefix."""
        pairs = [pair for module, kv in self._computed.items() for pair in zip(kv, self.leaves[module], strict=True)]
        self.leaves, self._computed = {}, {}
        if reached := [(tensor, leaf.grad.to(tensor.dtype)) for tensor, leaf in pairs if leaf.grad is not None]:
            torch.autograd.backward(*zip(*reached, strict=True))  # type: ignore[arg-type]


def _leaf(tensor: Tensor) -> Tensor:
    # In fp32, since a sum over many micro-batches loses its small terms in bf16.
    return tensor.detach().float().requires_grad_() if tensor.requires_grad else tensor
