"""No saving is trusted until it has given the plain path's losses and gradients, on this model and this device."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from slurmtune_api.results import Saving
from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.errors import first_line
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.fast.patches import bare
from slurmtune_trainer.models import precision, reshard
from slurmtune_trainer.planning.savings import NEEDS_PACKING

log = logging.getLogger(__name__)
# As a share of the whole. A wrong kernel is off by about 1, and bf16 alone by some hundredths in a deep model.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2}
_SAMPLES_A_WEIGHT, _TRIAL_ADAPTER = 512, 0.005
_STEM, _BRANCH, _OWN, _CHUNK_ROWS = 8, 8, (5, 9, 7), 6


class _Outcome(NamedTuple):
    losses: Tensor
    gradients: Tensor


def prove(
    engine: Engine, wanted: list[Saving], *, sharded: bool = False, anyone: Callable[[bool], bool] = bool
) -> dict[Saving, str]:
    """Leave the engine with those that passed, and say what the others did. Ranks agree through `anyone`."""
    faults: dict[Saving, str] = {}
    # Sharded ranks are in lockstep, so one whose node lacks a compiler must not find that out in mid-pass.
    if sharded and "compiledLayers" in wanted and anyone(not _can_compile(engine.model.device)):
        faults["compiledLayers"] = "a node cannot compile"
    wanted = [saving for saving in wanted if saving not in faults]
    with _on_trial(engine, has_dropout="sharedPrefix" not in wanted):
        plain = _outcome(engine, sharded)

        def fault_of(savings: list[Saving]) -> str | None:
            fault = _fault(engine, savings, plain, sharded)
            return (fault or "failed on another rank") if anyone(bool(fault)) else None

        passed = [] if fault_of(wanted) else wanted
        for saving in [] if passed else wanted:
            if saving in NEEDS_PACKING and "packing" not in passed:
                faults[saving] = "needs packing"
            elif fault := fault_of([*passed, saving]):
                log.warning("Going without %s, which %s", saving, fault)
                faults[saving] = fault
            else:
                passed.append(saving)
    engine.adopt(passed)
    return faults


@contextmanager
def _on_trial(engine: Engine, *, has_dropout: bool) -> Iterator[None]:
    """A new adapter is zero, which would hide most of what can go wrong with it."""
    model, draw = engine.model, torch.Generator().manual_seed(0)
    was_training, chunk_rows = model.training, engine.chunk_rows
    zero = [weight.data for name, weight in model.named_parameters() if "lora_B" in name and not weight.any()]
    for weight in zero:
        weight.copy_(_TRIAL_ADAPTER * torch.randn(weight.shape, generator=draw))
    model.train(was_training and not has_dropout)
    engine.chunk_rows = _CHUNK_ROWS
    engine.adopt([])
    yield
    for weight in zero:
        weight.zero_()
    model.train(was_training)
    engine.chunk_rows = chunk_rows


def _fault(engine: Engine, savings: list[Saving], plain: _Outcome, sharded: bool) -> str | None:
    try:
        engine.adopt(savings)
        return _difference(_outcome(engine, sharded), plain, _TOLERANCE[precision(engine.model.device)])
    except Exception as error:
        log.info("With %s", ", ".join(savings), exc_info=error)
        if sharded:  # FSDP was left in mid-pass. Before torch 2.13, only a whole pass puts that right
            engine.adopt([])
            getattr(bare(engine.model), "reset_iter_state", lambda: _outcome(engine, sharded))()
            reshard(engine.model)
        return f"failed at start-up with {type(error).__name__}: {first_line(error)[:60]}"


def _can_compile(device: torch.device) -> bool:
    try:
        return bool(torch.compile(lambda zeros: zeros.cos() + 1)(torch.zeros(8, device=device)).all())
    except Exception as error:
        log.warning("Cannot compile: %s", first_line(error))
        return False


def _outcome(engine: Engine, sharded: bool) -> _Outcome:
    sequences, model = _sequences(engine.model.config.get_text_config().vocab_size), engine.model
    weights = [weight for weight in model.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    has_stem = "sharedPrefix" in engine.savings and not sharded
    model.zero_grad()
    try:
        stem = engine.stem(numpy.array(sequences[0].tokens[: _STEM * has_stem]))
        losses = engine.judged(sequences, stem)[:, 0]
        if weights:
            losses.mean().backward()
            stem.backward()
        samples = [_sample(weight.grad) for weight in weights if weight.grad is not None]
        return _Outcome(losses.detach(), torch.cat([losses.new_zeros(1), *samples]))
    finally:
        model.zero_grad()


def _sequences(vocabulary: int) -> list[Sequence]:
    """All have a stem in common, and two of them more than that."""
    draw = numpy.random.RandomState(0)
    stem, branch, *ends = (draw.randint(vocabulary // 2, size=size).tolist() for size in (_STEM, _BRANCH, *_OWN))
    rows = [stem + branch + ends[0], stem + branch + ends[1], stem + ends[2]]
    return [Sequence(row, [position >= len(row) - 5 for position in range(len(row))]) for row in rows]


def _sample(gradient: Tensor) -> Tensor:
    values = (gradient.to_local() if isinstance(gradient, DTensor) else gradient).flatten()
    return values[:: len(values) // _SAMPLES_A_WEIGHT | 1].to(torch.float32, copy=True)


def _difference(found: _Outcome, plain: _Outcome, tolerance: float) -> str | None:
    sizes = {"losses": (plain.losses - plain.losses.mean()).norm(), "gradients": plain.gradients.norm()}
    for (name, size), ours, theirs in zip(sizes.items(), found, plain, strict=True):
        if not (ours - theirs).norm() <= tolerance * size + 1e-5:
            return f"gave other {name} than the plain path at start-up"
    return None
