"""Attention within a pack, through Transformers' AttentionInterface. Each row sees only its own path."""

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

from slurmtune_trainer.fast.packs import Ints, Pack
from slurmtune_trainer.fast.patches import bare
from slurmtune_trainer.models import LanguageModel, precision, sent

SIGHT = "sight"  # the keyword by which a model's layers pass on who sees whom
_OWN_NAMES = {"sdpa": "slurmtune_sdpa", "eager": "slurmtune_eager"}
# torch 2.11 has no such switch, and always allows it.
_GROUPED_QUERIES: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
KeysAndValues = dict[torch.nn.Module, tuple[Tensor, Tensor]]
Keep = Callable[[torch.nn.Module, Tensor, Tensor], None]


@dataclass(frozen=True)
class Attention:
    """One layer's attention as the model would do it, on tensors of [rows, heads, tokens, width]."""

    module: torch.nn.Module
    is_eager: bool
    options: dict[str, Any]

    @property
    def window(self) -> int | None:
        return self.options.get("sliding_window")

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, distances: Tensor | None) -> Tensor:
        """`distances` says how far back each key lies from each query. Without it, a square is causal."""
        mask = None
        if distances is not None:
            hidden = (distances < 0) | (distances >= self.window) if self.window else distances < 0
            mask = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
        if query.shape[2] == 1 and mask is not None and not self.is_eager:
            # Heads that share their keys go as tokens of one head. Transformers would copy the keys for each.
            grouped, scale = query.reshape(*key.shape[:2], -1, query.shape[-1]), self.options.get("scaling")
            seen = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
            return seen.reshape(len(query), 1, query.shape[1], -1)
        family: Any = inspect.getmodule(type(self.module))
        attend = family.eager_attention_forward if self.is_eager else sdpa_attention_forward
        found: Tensor = attend(self.module, query, key, value, mask, **self.options)[0]
        return found


@contextmanager
def by_sight(model: LanguageModel) -> Iterator[None]:
    """Inside, every call of the model takes a sight, whose `attend` stands in for its attention and its mask."""
    decoder = bare(model).get_decoder()
    own = decoder.config._attn_implementation
    decoder.set_attn_implementation(_OWN_NAMES[own])
    try:
        yield
    finally:
        decoder.set_attn_implementation(own)


def _interface(is_eager: bool) -> Callable[..., tuple[Tensor, None]]:
    def attend(module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
        options.pop("attention_mask", None)
        return options.pop(SIGHT).attend(Attention(module, is_eager, options), query, key, value), None

    # Its shapes follow the rows, and would have a compiled layer compile again at every step.
    uncompiled: Callable[..., tuple[Tensor, None]] = torch.compiler.disable(attend)
    return uncompiled


for _own, _name in _OWN_NAMES.items():
    AttentionInterface.register(_name, _interface(_own == "eager"))


class Runs:
    """For each row, a run of queries and the keys of its path. The last query and the last key are one token."""

    def __init__(self, pack: Pack, counts: list[int], device: torch.device) -> None:
        runs = [(path, count) for path, count in zip(pack.paths, counts, strict=True) if count]
        self.query_counts, self.key_counts = [count for _, count in runs], [len(path) for path, _ in runs]
        queries = numpy.concatenate([path[-count:] for path, count in runs]) - pack.stem_length
        self.queries = _unless_all(queries, len(pack.tokens), device)
        keys = numpy.concatenate([path for path, _ in runs])
        self.keys = _unless_all(keys, pack.stem_length + len(pack.tokens), device)
        starts = numpy.cumsum([[0, *self.query_counts], [0, *self.key_counts]], axis=1, dtype=numpy.int32)
        self.query_starts, self.key_starts = (sent(row, device) for row in starts)


@dataclass(frozen=True)
class PackSight:
    pack: Pack
    runs: Runs
    stem: KeysAndValues
    keep: Keep | None
    """Is shown each layer's keys and values, by place."""
    flash: bool

    def for_last_layer(self) -> "PackSight":
        """Only the queries from each row's first pick on."""
        pack, picks = self.pack, numpy.append(numpy.sort(self.pack.picks), len(self.pack.tokens))
        ends = numpy.cumsum(pack.own)
        counts = numpy.maximum(ends - picks[numpy.searchsorted(picks, ends - pack.own)], 0)
        return replace(self, runs=Runs(pack, counts.tolist(), self.runs.key_starts.device))

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype, runs = precision(query.device), self.runs
        query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
        if self.stem:
            key, value = (
                torch.cat([earlier.to(dtype), own])
                for earlier, own in zip(self.stem[attention.module], (key, value), strict=True)
            )
        if self.keep:
            self.keep(attention.module, key, value)
        attend = _flash if self.flash else _run_by_run
        found = attend(attention, _taken(query, runs.queries), _taken(key, runs.keys), _taken(value, runs.keys), runs)
        if runs.queries is not None:
            found = found.new_zeros(len(query), *found.shape[1:]).index_copy_(0, runs.queries.to(found.device), found)
        return found.unsqueeze(0)


def _flash(attention: Attention, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
    found = varlen_attn(
        query,
        key,
        value,
        runs.query_starts.to(query.device),
        runs.key_starts.to(query.device),
        max(runs.query_counts),
        max(runs.key_counts),
        scale=attention.options.get("scaling"),
        window_size=(attention.window - 1 if attention.window else -1, 0),
        **_GROUPED_QUERIES,
    )
    assert isinstance(found, Tensor)
    return found


def _run_by_run(attention: Attention, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
    parts = zip(query.split(runs.query_counts), key.split(runs.key_counts), value.split(runs.key_counts), strict=True)
    found = [_one_run(attention, *run) for run in parts]
    return torch.cat(found) if len(found) > 1 else found[0]


def _one_run(attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    before, distances = len(key) - len(query), None
    if attention.is_eager or before > len(query) or len(key) > (attention.window or len(key)):
        positions = torch.arange(len(key), device=key.device)
        before, distances = 0, (positions[before:, None] - positions)[None, None]
    elif before:
        # A causal kernel skips half of a square, so queries that are thrown away cost less than a mask.
        query = pad(query, (0, 0, 0, 0, before, 0))
    query, key, value = (part.transpose(0, 1).unsqueeze(0) for part in (query, key, value))
    found = attention(query, key, value, distances).squeeze(0)
    return found[before:] if before else found


def _unless_all(indexes: Ints, count: int, device: torch.device) -> Tensor | None:
    return None if numpy.array_equal(indexes, numpy.arange(count)) else sent(indexes, device)


def _taken(tensor: Tensor, indexes: Tensor | None) -> Tensor:
    return tensor if indexes is None else tensor.index_select(0, indexes.to(tensor.device))
