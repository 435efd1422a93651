"""Merges an adapter into its base model layer by layer, so that host memory never holds more than a few layers.

Each pass takes an empty copy of the model, on the meta device, and has Transformers load one part into it. PEFT puts
the adapter on that copy, and what is real in it is merged and written as one shard.
"""

import gc
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.modeling.export import copy_settings, stored_dtype
from slurmtune_trainer.modeling.loading import from_config, load_weights, quantization_of, read_config, read_weights
from slurmtune_trainer.modeling.lora import load_adapter

_Weights = dict[str, torch.Tensor]
_PART_BYTES = 128 << 20  # smaller layers share a pass


@torch.no_grad()
def write_merged(model: Path, adapter: Path, recipe: Recipe, to: Path, *, in_16_bits: bool) -> None:
    """Merges into the unquantized base weights, also after QLoRA. Each sum is made in fp32, and rounded once."""
    to.mkdir()
    checkpoint = _Checkpoint(model, recipe)
    stored = checkpoint.empty.dtype
    dtype = torch.bfloat16 if in_16_bits and stored.itemsize > 2 else stored
    with torch.device("meta"):
        result = from_config(read_config(model, recipe), recipe, dtype)
    shards, parts = {}, checkpoint.parts()
    for number, keys in enumerate(parts, 1):
        name = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        shards[name] = _write_shard(_merged(checkpoint.load(keys), adapter, stored, dtype), result, to / name)
        if number < len(parts):
            gc.collect()  # PEFT's modules refer to each other, and would keep this part's weights
    if len(shards) > 1:
        _write_index(shards, to)
    result.config.architectures = [type(result).__name__]
    result.config.save_pretrained(to)
    copy_settings(model, to)


class _Checkpoint:
    """Loads some of a model's weights as `from_pretrained` would: renamed, dequantized, and with experts fused."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        config = read_config(folder, recipe)
        dtype = stored_dtype(config) if quantization_of(config) else "auto"
        # Transformers has no call that loads a part, so we note how it loads the whole.
        self._load = PreTrainedModel._load_pretrained_model
        with mock.patch.object(PreTrainedModel, "_load_pretrained_model", wraps=self._load) as loader:
            self.empty = load_weights(folder, recipe, dtype=dtype, device_map="meta")
        _, _, self._files, settings = loader.call_args.args
        self._folder, self._settings = folder, replace(settings, device_map=None)
        self._file_of: dict[str, str] = {}

    def parts(self) -> list[list[str]]:
        """The checkpoint's keys, in whole layers. All that is in no layer, such as the embeddings, counts as one."""
        layers: dict[str, dict[str, int]] = defaultdict(dict)
        for file in self._files:
            for key, weight in read_weights(file):
                layer = re.match(r".*?\.\d+\.", key)
                self._file_of[key], layers[layer[0] if layer else ""][key] = file, weight.nbytes
        parts: list[dict[str, int]] = []
        for _, sizes in sorted(layers.items(), key=lambda item: (len(item[0]), item[0])):
            if not parts or sum(parts[-1].values()) + sum(sizes.values()) > _PART_BYTES:
                parts.append({})
            parts[-1] |= sizes
        return list(map(list, parts))

    def load(self, keys: list[str]) -> PreTrainedModel:
        model, weights = deepcopy(self.empty), _Weights()
        for file in {self._file_of[key] for key in keys}:
            weights |= dict(read_weights(file, [key for key in keys if self._file_of[key] == file]))
        outcome, _ = self._load(model, weights, None, self._settings)
        if faults := [*outcome.conversion_errors, *(name for name, *_ in outcome.mismatched_keys)]:
            raise InputError("InvalidModel", f"Transformers cannot load {faults[0]} of {self._folder} for a merge.")
        if {name for tie in model.all_tied_weights_keys.items() for name in tie} - outcome.missing_keys:
            model.tie_weights(missing_keys=outcome.missing_keys, recompute_mapping=False)
        return model


def _merged(base: PreTrainedModel, adapter: Path, stored: torch.dtype, dtype: torch.dtype) -> _Weights:
    """The weights that `base` holds, with the adapter in them. Those in `stored` become `dtype`."""
    with warnings.catch_warnings(action="ignore"):  # of the other parts, and of layers that are merged already
        with _without_needless_initialization():
            model = load_adapter(base, adapter)
        for layer in model.modules():
            if isinstance(layer, BaseTunerLayer):
                _merge(layer)
                layer.merged_adapters = list(layer.active_adapters)
        weights = model.merge_and_unload().state_dict()  # `unload` would drop the trained modules_to_save
    return {name: one.to(dtype) if one.dtype == stored else one for name, one in weights.items() if not one.is_meta}


@contextmanager
def _without_needless_initialization() -> Iterator[None]:
    """Some initializations, such as PiSSA, also rewrite the base weights. Those must run, on weights that are real."""

    def if_real(initialize: Callable[..., None]) -> Callable[..., None]:
        return lambda layer, *rest: None if layer.get_base_layer().weight.is_meta else initialize(layer, *rest)

    guarded: dict[str, Any] = {name: if_real(one) for name, one in vars(LoraLayer).items() if name.endswith("_init")}
    with no_init_weights(), mock.patch.multiple(LoraLayer, **guarded):
        yield


def _merge(layer: Any) -> None:
    owner = layer.get_base_layer()
    own = dict(owner.named_parameters(recurse=False))
    if isinstance(layer, ParamWrapper):
        own = {layer.parameter_name: layer.get_param()}
    if any(weight.is_meta for weight in own.values()):
        return
    if isinstance(layer, ParamWrapper) and layer.get_param().ndim == 3:
        _merge_experts(layer)
        return
    # Copies, which also keep the sum out of a weight that is tied to this one.
    for name, weight in own.items():
        setattr(owner, name, torch.nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
    layer.merge()
    for name, weight in own.items():
        getattr(owner, name).data = getattr(owner, name).to(weight.dtype)


def _merge_experts(layer: ParamWrapper) -> None:
    """One at a time. PEFT would make the update of them all at once, and round it before it adds it."""
    stack = layer.get_param()
    with mock.patch.object(layer, "get_param", return_value=torch.empty(0)):  # it gives the factors in this one's dtype
        lefts, rights, scaling = layer.get_delta_factors(layer.active_adapters[0])
    for expert, left, right in zip(stack, lefts, rights, strict=True):
        expert.copy_((left @ right).mul_(scaling).add_(expert))


def _write_shard(weights: _Weights, result: PreTrainedModel, file: Path) -> dict[str, int]:
    """In the layout that the model is published in. Returns the size of each tensor."""
    ties = {name: source for name, source in result.all_tied_weights_keys.items() if name in weights}
    if all(source in weights and torch.equal(weights[name], weights[source]) for name, source in ties.items()):
        weights = {name: weight for name, weight in weights.items() if name not in ties}
    else:  # the adapter has changed the LM head and the embeddings in different ways
        result.config.tie_word_embeddings = result.config.get_text_config().tie_word_embeddings = False
    published = {name: weight.contiguous() for name, weight in revert_weight_conversion(result, weights).items()}
    save_file(published, file, metadata={"format": "pt"})
    return {name: weight.nbytes for name, weight in published.items()}


def _write_index(shards: dict[str, dict[str, int]], to: Path) -> None:
    index = {
        "metadata": {"total_size": sum(sum(sizes.values()) for sizes in shards.values())},
        "weight_map": {name: file for file, sizes in shards.items() for name in sizes},
    }
    (to / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")
