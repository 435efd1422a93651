"""The parity check at start-up: an optimization is used only if it gives the plain path's losses and gradients.

The plain path is the engine with no optimizations. Both get a tiny batch, on the run's own model and device.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.optimizations import NEEDS_PACKING
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.modeling.loading import reshard, unwrap

log = logging.getLogger(__name__)
# Relative error. A wrong kernel is off by about 1, and bf16 alone by some hundredths in a deep model.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2}
_SAMPLES_PER_GRADIENT, _LORA_B_STD = 512, 0.005
_PREFIX, _BRANCH, _SUFFIXES, _CHUNK_TOKENS = 8, 8, (5, 9, 7), 6  # in tokens, for the test batch


class _Result(NamedTuple):
    losses: Tensor
    gradients: Tensor


def check_parity(
    engine: Engine, wanted: list[Optimization], *, sharded: bool = False, any_rank: Callable[[bool], bool] = bool
) -> dict[Optimization, str]:
    """Configures the engine with those that pass, and returns why the others failed. Ranks agree by `any_rank`."""
    failures: dict[Optimization, str] = {}
    # Sharded ranks are in lockstep, so one whose node lacks a compiler must not find that out in mid-pass.
    if sharded and "compiledLayers" in wanted and any_rank(not _can_compile(engine.model.device)):
        failures["compiledLayers"] = "a node cannot compile"
    wanted = [optimization for optimization in wanted if optimization not in failures]
    with _test_setup(engine, has_dropout="sharedPrefix" not in wanted):
        expected = _forward_backward(engine, sharded)

        def failure_of(optimizations: list[Optimization]) -> str | None:
            failure = _failure(engine, optimizations, expected, sharded)
            return (failure or "failed on another rank") if any_rank(bool(failure)) else None

        passed = [] if failure_of(wanted) else wanted  # all at once, and only if that fails one by one
        for optimization in [] if passed else wanted:
            if optimization in NEEDS_PACKING and "packing" not in passed:
                failures[optimization] = "needs packing"
            elif failure := failure_of([*passed, optimization]):
                log.warning("Going without %s, which %s", optimization, failure)
                failures[optimization] = failure
            else:
                passed.append(optimization)
    engine.configure(passed)
    return failures


@contextmanager
def _test_setup(engine: Engine, *, has_dropout: bool) -> Iterator[None]:
    """Turns off dropout, and randomizes a new adapter's lora_B, whose zeros would hide most bugs in LoRA."""
    model, generator = engine.model, torch.Generator().manual_seed(0)
    was_training, chunk_tokens = model.training, engine.chunk_tokens
    ups = [_local(weight.data) for name, weight in model.named_parameters() if "lora_B" in name]
    zeros = [weight for weight in ups if not weight.any()]
    for weight in zeros:
        weight.copy_(_LORA_B_STD * torch.randn(weight.shape, generator=generator))
    model.train(was_training and not has_dropout)
    engine.chunk_tokens = _CHUNK_TOKENS
    engine.configure([])
    yield
    for weight in zeros:
        weight.zero_()
    model.train(was_training)
    engine.chunk_tokens = chunk_tokens


def _failure(engine: Engine, optimizations: list[Optimization], expected: _Result, sharded: bool) -> str | None:
    try:
        engine.configure(optimizations)
        return _difference(_forward_backward(engine, sharded), expected, _TOLERANCE[precision(engine.model.device)])
    except Exception as error:
        log.info("With %s", ", ".join(optimizations), exc_info=error)
        if sharded:  # FSDP was left in mid-pass. Before torch 2.13, only a whole pass puts that right
            engine.configure([])
            getattr(unwrap(engine.model), "reset_iter_state", lambda: _forward_backward(engine, sharded))()
            reshard(engine.model)
        return f"failed at start-up with {type(error).__name__}: {first_line(error)[:60]}"


def _can_compile(device: torch.device) -> bool:
    try:
        return bool(torch.compile(lambda zeros: zeros.cos() + 1)(torch.zeros(8, device=device)).all())
    except Exception as error:
        log.warning("Cannot compile: %s", first_line(error))
        return False


def _forward_backward(engine: Engine, sharded: bool) -> _Result:
    sequences, model = _test_sequences(engine.model.config.get_text_config().vocab_size), engine.model
    weights = [weight for weight in model.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    has_prefix = "sharedPrefix" in engine.optimizations and not sharded
    model.zero_grad()
    try:
        prefix = engine.prefill_prefix(numpy.array(sequences[0].tokens[: _PREFIX * has_prefix]))
        losses = -engine.forward(sequences, prefix).logprobs
        if weights:
            losses.mean().backward()
            prefix.backward()
        samples = [_subsample(weight.grad) for weight in weights if weight.grad is not None]
        return _Result(losses.detach(), torch.cat([losses.new_zeros(1), *samples]))
    finally:
        model.zero_grad()


def _test_sequences(vocabulary: int) -> list[TokenSequence]:
    """Three sequences that share a prefix. Two of them also share the branch that follows it."""
    generator = numpy.random.RandomState(0)
    sizes = (_PREFIX, _BRANCH, *_SUFFIXES)
    prefix, branch, *suffixes = (generator.randint(vocabulary // 2, size=size).tolist() for size in sizes)
    rows = [prefix + branch + suffixes[0], prefix + branch + suffixes[1], prefix + suffixes[2]]
    return [TokenSequence(row, [position >= len(row) - 5 for position in range(len(row))]) for row in rows]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _subsample(gradient: Tensor) -> Tensor:
    values = _local(gradient).flatten()
    return values[:: len(values) // _SAMPLES_PER_GRADIENT | 1].to(torch.float32, copy=True)


def _difference(actual: _Result, expected: _Result, tolerance: float) -> str | None:
    sizes = {"losses": (expected.losses - expected.losses.mean()).norm(), "gradients": expected.gradients.norm()}
    for (name, size), ours, theirs in zip(sizes.items(), actual, expected, strict=True):
        if not (ours - theirs).norm() <= tolerance * size + 1e-5:
            return f"gave other {name} than the plain path at start-up"
    return None
