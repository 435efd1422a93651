"""One real step of the model's architecture on a CPU, with random weights, at a tiny size.

It refuses a model only for a failure that the GPUs would have too. One that may come from the shrinking, or from the
lack of a GPU, is logged, and the run goes on unchecked.
"""

import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError, first_line, raised_at
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.modeling.loading import TINY_PARAMETERS, LanguageModel, from_config, language_modules
from slurmtune_trainer.modeling.targets import kind_of
from slurmtune_trainer.planning.shrinking import layers_for_every_kind, shrunk

log = logging.getLogger(__name__)
_MAX_PARAMETERS = 4 * TINY_PARAMETERS  # 320 MB with their gradients
_ROWS = [TokenSequence(list(range(3, 3 + length)), [position > 3 for position in range(length)]) for length in (9, 6)]
_OF_THIS_MACHINE = re.compile(
    r"cuda|\bgpu|\bcpu\b|triton|flash.?att|xformers|mamba_ssm|causal_conv1d|allocate memory|MemoryError", re.IGNORECASE
)


class Trial:
    """Steps the plain model at once. The other methods step it again, in the form that the recipe trains."""

    def __init__(self, real: PreTrainedModel, recipe: Recipe) -> None:
        """`real` is the model at its own size, on the meta device."""
        self._recipe = recipe
        self._model: PreTrainedModel | None = None
        self.untrainable: set[str] = set()
        """The kinds of module on which an adapter would learn nothing."""
        failure: Exception | None = None
        for make_config in _configs(real):
            try:
                self._model = self._first_step(make_config())
                return
            except Exception as error:
                failure = error
        assert failure
        if not _may_be_this_machine(failure) and (_is_tiny(real) or self._fails_alike(real, failure)):
            raise InputError("InvalidModel", f"{recipe.model.source} {self._fails(failure)}") from failure
        log.info("No trial step: at a tiny size on a CPU, the model %s", self._fails(failure))

    @property
    def has_run(self) -> bool:
        return self._model is not None

    def in_four_bits(self) -> None:
        if not self._model:
            return
        try:
            with _packed_as_by_bitsandbytes(self._model):
                self._step(self._model)
        except Exception as error:
            cause = f"{self._recipe.model.source} reads its layers' weights itself"
            message = f"{cause}, so in 4 bits it {self._fails(error)} Use method: lora."
            raise InputError("InvalidModel", message) from error
        self._model.zero_grad()

    def with_adapter(self, add_adapter: Callable[[PreTrainedModel], LanguageModel], field: str) -> None:
        if not self._model:
            return
        try:
            model = add_adapter(self._model)
        except Exception as error:  # it fits the real model, so it names a layer or a token that the tiny one lacks
            log.info("No trial step with the adapter: %s", first_line(error))
            return
        try:
            self._step(model)
        except Exception as error:
            if not _may_be_this_machine(error):
                message = f"With this adapter the model {self._fails(error)} Check {field}."
                raise InputError("InvalidLora", message) from error

    def _first_step(self, config: PreTrainedConfig) -> PreTrainedModel:
        with no_init_weights():  # memory that is never written takes no room, and that is all of the towers'
            model = from_config(config, self._recipe, torch.float32)
        weights = _language_weights(model)
        if (count := sum(weight.numel() for weight in weights)) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
        generator = torch.Generator().manual_seed(0)
        for weight in weights:
            if weight.is_floating_point():
                weight.data.uniform_(-0.1, 0.1, generator=generator)
        with _watching(model) as untrainable:
            self._step(model)
        self.untrainable = untrainable if self._recipe.trains else set()
        model.zero_grad()
        return model

    def _step(self, model: LanguageModel) -> None:
        threads, trains = torch.get_num_threads(), self._recipe.trains
        torch.set_num_threads(1)
        try:
            with torch.set_grad_enabled(trains):
                loss = -Engine(model.train(trains)).forward(_ROWS).logprobs.mean()
            if trains:
                loss.backward()
        finally:
            torch.set_num_threads(threads)

    def _fails_alike(self, real: PreTrainedModel, failure: Exception) -> bool:
        """Whether the real sizes fail in the same place. Fake tensors have only shapes, so that takes no memory."""
        try:
            with FakeTensorMode(allow_non_fake_inputs=True), no_init_weights():
                self._step(from_config(real.config, self._recipe, torch.float32))
        except Exception as error:
            is_of_faking = type(error).__module__.startswith(("torch._subclasses", "torch.fx"))
            return not is_of_faking and _place(error) == _place(failure)
        return False

    def _fails(self, error: Exception) -> str:
        step = "a training step" if self._recipe.trains else "a forward pass"
        said = first_line(error)[:120].rstrip(".")
        return f"fails in {step}, with {type(error).__name__} at {raised_at(error)}: {said}."


def _configs(real: PreTrainedModel) -> list[Callable[[], PreTrainedConfig]]:
    """What to try, the cheapest first. Some configs count their layers in ways that do not survive a cut."""
    if _is_tiny(real):
        return [lambda: real.config]
    counts = {layers_for_every_kind(real), real.config.get_text_config().num_hidden_layers}
    return [partial(shrunk, real.config, count) for count in sorted(counts)]


def _is_tiny(model: PreTrainedModel) -> bool:
    return sum(weight.numel() for weight in _language_weights(model)) < TINY_PARAMETERS


def _language_weights(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    return [weight for part in language_modules(model).values() for weight in part.parameters(recurse=False)]


@contextmanager
def _watching(model: PreTrainedModel) -> Iterator[set[str]]:
    """Afterwards the set has the kinds of layer that were used, but never as an adapter needs: called, with a tensor
    for a result, and reached by a gradient. Mamba's dt_proj, say, is used only through its weight."""
    layers = {name: part for name, part in language_modules(model).items() if "weight" in part._parameters}
    returns_tensor: dict[str, bool] = {}
    untrainable: set[str] = set()

    def record(name: str, _: object, __: object, output: object) -> None:
        returns_tensor[name] = isinstance(output, torch.Tensor)

    with ExitStack() as hooks:
        for name, part in layers.items():
            hooks.enter_context(part.register_forward_hook(partial(record, name)))
        yield untrainable
    reached = {name for name, part in layers.items() if getattr(part.weight, "grad", None) is not None}
    untrainable |= set(map(kind_of, reached | returns_tensor.keys()))
    untrainable -= {kind_of(name) for name in reached if returns_tensor.get(name)}


@contextmanager
def _packed_as_by_bitsandbytes(model: PreTrainedModel) -> Iterator[None]:
    """Each linear layer computes as before, but its `weight` is a column of bytes."""
    kept = HfQuantizer.get_modules_to_not_convert(model, None, list(model._keep_in_fp32_modules or ()))
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(vars(model.config.get_text_config()), _is_quantized=True))
        for name, layer in language_modules(model).items():
            if type(layer) is torch.nn.Linear and should_convert_module(name, kept):
                forward = partial(torch.nn.functional.linear, weight=layer.weight, bias=layer.bias)
                packed = torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8)
                patches.enter_context(mock.patch.dict(vars(layer), forward=forward, weight=packed))
        yield


def _place(error: Exception) -> tuple[str, int | None] | None:
    """The innermost line outside torch, whose own frames differ between devices."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename]
    return (frames[-1].filename, frames[-1].lineno) if frames else None


def _may_be_this_machine(error: Exception) -> bool:
    return bool(_OF_THIS_MACHINE.search(f"{error!r} {raised_at(error)}"))
