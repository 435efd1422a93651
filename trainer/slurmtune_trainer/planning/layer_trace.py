"""Measures what a model's layers keep for the backward pass, by running one of each kind as a GPU would.

The tensors are fake, so any family is measured, at its real size.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slurmtune_api.recipe import Recipe
from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.core.records import BytesPerToken, LayerMemory, ModelShape
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.patches import Forward, forwards_replaced
from slurmtune_trainer.modeling.loading import TINY_PARAMETERS, LanguageModel, layers_of
from slurmtune_trainer.planning.fake_gpu import fake_gpu, traceable_optimizations

log = logging.getLogger(__name__)
_LENGTH, _SHORT_LENGTH = 1021, 61  # of the row. They are primes, so that no size of a model is taken for them
_MAX_OPERATIONS = 2000  # a layer with more loops over its tokens, as Mamba's does, and gets the short row
_TEMPORARIES = 3  # a backward pass has about this many gradients at once of a layer's largest activation


class _TooManyOperationsError(Exception):
    pass


class _Origin(NamedTuple):
    layer: Module | None
    is_square: bool
    """Whether it has a number for each pair of tokens, as attention's scores do."""


def with_layer_memory(shape: ModelShape, model: LanguageModel, recipe: Recipe) -> ModelShape:
    """`model` is on the meta device. One that is tiny, or whose code reads its tensors' values, is not traced."""
    if not recipe.trains or shape.largest_layer * shape.layers < TINY_PARAMETERS:
        return shape
    is_full = recipe.tuning == "full"
    used = traceable_optimizations(shape.unsupported | {"lastLayer": "one layer stands for all"}, adapter=not is_full)
    try:
        # Under FSDP the weights are gathered in bf16. Without it trained ones are fp32, and so is more of what is kept.
        whole = _layer_memory(model, used, torch.float32)
        sharded = _layer_memory(model, used, torch.bfloat16) if is_full else None
    except Exception as error:  # whatever the cause, the trial step has judged whether the model can train
        log.info("Memory is estimated from the config, as the layers cannot be traced: %s", first_line(error))
        return shape
    return shape.model_copy(update={"layer_memory": whole, "sharded_layer_memory": sharded})


def _layer_memory(model: LanguageModel, used: list[Optimization], trained: torch.dtype) -> LayerMemory:
    first_of_kind: dict[object, Module] = {}
    stand_ins = {layer: first_of_kind.setdefault(_kind(layer), layer) for layer in layers_of(model)}
    skipped = {part for layer, first in stand_ins.items() if layer is not first for part in layer.modules()}
    with fake_gpu(), _fake_weights(model, skipped, trained), closing(Engine(model.train())) as engine:
        engine.mixers = [mixer for mixer in engine.mixers if mixer not in skipped]
        engine.configure(used)
        try:
            kept, largest = _forward(engine, stand_ins, length := _LENGTH)
        except _TooManyOperationsError:
            kept, largest = _forward(engine, stand_ins, length := _SHORT_LENGTH)
        engine.configure(used, 1, selective=True)
        kept_selectively, _ = _forward(engine, stand_ins, length)

    def mean(sizes: Counter[_Origin]) -> BytesPerToken:
        return _per_token(lambda square: fmean(sizes[_Origin(layer, square)] for layer in stand_ins.values()), length)

    def most(square: bool) -> int:
        origins = (_Origin(layer, square) for layer in first_of_kind.values())
        return max(kept[origin] + _TEMPORARIES * largest[origin] for origin in origins)

    return LayerMemory(kept=mean(kept), kept_selectively=mean(kept_selectively), working=_per_token(most, length))


def _forward(engine: Engine, stand_ins: dict[Module, Module], length: int) -> tuple[Counter[_Origin], Counter[_Origin]]:
    """What one row leaves in memory, and its largest tensors. A layer whose kind has run hands on the last output."""
    allocations = _Allocations(engine.model, length)
    outputs: list[Any] = []

    def run(layer: Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
        if stand_ins[layer] is layer:
            allocations.layer = layer
            outputs[:] = [forward(*arguments, **options)]
            allocations.layer = None
        return outputs[0]

    row = TokenSequence([0] * (length + 1), [False] * length + [True])
    # Without a gradient for its input, the first layer would keep less than the others.
    hook = engine.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    with hook, forwards_replaced({layer: partial(run, layer, layer.forward) for layer in stand_ins}), allocations:
        scores = engine.forward([row])
    outputs.clear()
    kept = allocations.alive()
    del scores  # until here, since its graph holds what the layers keep
    return kept, allocations.largest


class _Allocations(TorchDispatchMode):
    """The activations that each layer makes. Casts of weights do not grow with the tokens, and are left out."""

    def __init__(self, model: LanguageModel, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layer: Module | None = None
        self.largest: Counter[_Origin] = Counter()
        self._length = length
        self._operations: Counter[Module | None] = Counter()
        self._of_weights = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations[self.layer] += func is not torch.ops.prim.device.default
        if self._length == _LENGTH and self._operations[self.layer] > _MAX_OPERATIONS:
            raise _TooManyOperationsError
        result = func(*args, **kwargs or {})
        sources = [tensor.untyped_storage() in self._of_weights for tensor in _tensors((args, kwargs))]
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if sources and all(sources):
                self._of_weights.add(storage)
            elif storage not in self._origins and storage not in self._of_weights:
                is_square = sum(0 <= size - self._length <= 1 for size in tensor.shape) > 1  # a sink is one more key
                origin = self._origins[storage] = _Origin(self.layer, is_square)
                self.largest[origin] = max(self.largest[origin], storage.nbytes())
        return result

    def alive(self) -> Counter[_Origin]:
        sizes: Counter[_Origin] = Counter()
        for storage, origin in self._origins.items():
            sizes[origin] += storage.nbytes()
        return sizes


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@contextmanager
def _fake_weights(model: LanguageModel, skipped: set[Module], trained: torch.dtype) -> Iterator[None]:
    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if not (isinstance(tensor, Parameter) and tensor.is_floating_point()):
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        dtype = trained if tensor.requires_grad else torch.bfloat16
        return Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)

    with ExitStack() as patches:
        for module in set(model.modules()) - skipped:
            tensors: Any
            for tensors in filter(None, (module._parameters, module._buffers)):
                fakes = {name: fake(tensor) for name, tensor in tensors.items() if tensor is not None}
                patches.enter_context(mock.patch.dict(tensors, fakes))
        yield


def _kind(layer: Module) -> object:
    """Its weights' shapes, and its switches, such as whether it slides or lends its keys to later layers."""
    switches = (value for part in layer.modules() for value in vars(part).values() if isinstance(value, bool))
    return tuple((name, weight.shape) for name, weight in layer.named_parameters()), tuple(switches)


def _per_token(size: Callable[[bool], float], length: int) -> BytesPerToken:
    """`size` gives the bytes of the square tensors, or of the others."""
    return BytesPerToken(fixed=round(size(False) / length), per_key=round(size(True) / length**2, 2))
