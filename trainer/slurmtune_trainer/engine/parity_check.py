"""The parity check at start-up: an optimization is used only if it gives the plain path's losses and gradients.

The plain path is the engine with no optimizations. Both get a tiny batch, on the run's own model and device.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine import graphs
from slurmtune_trainer.engine.continuous_batching import Decoder, GenerationRequest, grouped
from slurmtune_trainer.engine.engine import Engine, forward_request
from slurmtune_trainer.engine.generation import cache_budget, token_budget, without_training
from slurmtune_trainer.engine.optimizations import NEEDS
from slurmtune_trainer.engine.sampling import Sampling
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.modeling.loading import reshard, unwrap

log = logging.getLogger(__name__)
# Relative error. A wrong kernel is off by about 1, and bf16 alone by some hundredths in a deep model.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.2}
_NEED_A_COMPILER = ("compiledLayers", "linearAttention")
_OUT_OF_MEMORY_SIGNS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "[CUDA]: out of memory",
    "CUBLAS_STATUS_ALLOC",
)
_SAMPLES_PER_GRADIENT, _LORA_B_STD = 512, 0.005
_PREFIX, _BRANCH, _SUFFIXES, _CHUNK_TOKENS = 8, 8, (5, 9, 7), 6  # in tokens, for the test batch
_NEW_TOKENS = 12  # so that a graph is also replayed on new inputs from the host


class _Result(NamedTuple):
    losses: Tensor
    gradients: Tensor


class Workload(NamedTuple):
    """How training will use the engine."""

    sequences: Sequence[TokenSequence] = ()
    """As many as one rank gets in a step."""
    token_budget: int = 0
    checkpointed_share: float = 0
    selective: bool = False


def check_parity(
    engine: Engine,
    wanted: list[Optimization],
    workload: Workload = Workload(),  # noqa: B008 (immutable)
    *,
    sharded: bool = False,
    any_rank: Callable[[bool], bool] = bool,
) -> dict[Optimization, str]:
    """Configures the engine with those that pass, and returns why the others failed. Ranks agree by `any_rank`.

    Running out of memory is no optimization's failure: that error is raised, with the model as it was.
    """
    failures: dict[Optimization, str] = {}
    # Sharded ranks are in lockstep, so one whose node lacks a compiler must not find that out in mid-pass.
    compiling = [optimization for optimization in wanted if optimization in _NEED_A_COMPILER]
    if sharded and compiling and any_rank(not _can_compile(engine.model.device)):
        failures |= dict.fromkeys(compiling, "a node cannot compile")
    if "decodeGraph" in wanted and (sharded or len({weight.device for weight in engine.model.parameters()}) > 1):
        failures["decodeGraph"] = "the model is spread over several GPUs"
    wanted = [optimization for optimization in wanted if optimization not in failures]
    with _test_setup(engine, workload, has_dropout="sharedPrefix" not in wanted):
        expected = _forward_backward(engine, sharded)

        def failure_of(optimizations: list[Optimization]) -> str | None:
            # A rank whose GPU refuses a kernel must not leave the others waiting in a pass.
            if any_rank(bool(failure := _refusal(engine, optimizations, workload))):
                return failure or "failed on another rank"
            failure = _failure(engine, workload, expected, sharded)
            return (failure or "failed on another rank") if any_rank(bool(failure)) else None

        passed = [] if failure_of(wanted) else wanted  # all at once, and only if that fails one by one
        for optimization in [] if passed else wanted:
            if (needed := NEEDS.get(optimization)) and needed not in passed:
                failures[optimization] = f"needs {needed}"
            elif failure := failure_of([*passed, optimization]):
                log.warning("Going without %s, which %s", optimization, failure)
                failures[optimization] = failure
            else:
                passed.append(optimization)
    _configure(engine, passed, workload)
    return failures


def _configure(engine: Engine, optimizations: list[Optimization], workload: Workload) -> None:
    engine.configure(optimizations, workload.checkpointed_share, selective=workload.selective)


@contextmanager
def _test_setup(engine: Engine, workload: Workload, *, has_dropout: bool) -> Iterator[None]:
    """Turns off dropout, and randomizes a new adapter's lora_B, whose zeros would hide most bugs in LoRA."""
    model, generator = engine.model, torch.Generator().manual_seed(0)
    was_training, optimizations = model.training, engine.optimizations
    ups = [_local(weight.data) for name, weight in model.named_parameters() if "lora_B" in name]
    zeros = [weight for weight in ups if not weight.any()]
    try:
        for weight in zeros:
            weight.copy_(_LORA_B_STD * torch.randn(weight.shape, generator=generator))
        model.train(was_training and not has_dropout)
        _configure(engine, [], workload)
        yield
    finally:
        for weight in zeros:
            weight.zero_()
        model.zero_grad()
        model.train(was_training)
        _configure(engine, optimizations, workload)


def _refusal(engine: Engine, optimizations: list[Optimization], workload: Workload) -> str | None:
    try:
        _configure(engine, optimizations, workload)
    except Exception as error:
        return _reason(error, optimizations)
    return None


def _failure(engine: Engine, workload: Workload, expected: _Result, sharded: bool) -> str | None:
    try:
        if "compiledLayers" in engine.optimizations and workload.sequences:
            _compile_on_full_pack(engine, workload)
        tolerance = _TOLERANCE[precision(engine.model.device)]
        if "decodeGraph" in engine.optimizations:
            prompts = [row.tokens for row in _test_sequences(engine.model.config.get_text_config().vocab_size)]
            if not decoding_error(engine, prompts, _NEW_TOKENS) <= tolerance:
                return "gave other log-probabilities than a forward pass at start-up"
        return _difference(_forward_backward(engine, sharded), expected, tolerance)
    except Exception as error:
        reason = _reason(error, engine.optimizations)
        if sharded:  # FSDP was left in mid-pass. Before torch 2.13, only a whole pass puts that right
            _configure(engine, [], workload)
            getattr(unwrap(engine.model), "reset_iter_state", lambda: _forward_backward(engine, sharded))()
            reshard(engine.model)
        return reason


def decoding_error(engine: Engine, prompts: list[list[int]], new_tokens: int) -> float:
    """How far the log-probabilities of replayed decode steps are from a forward pass's, as a share of their spread."""
    requests = [
        GenerationRequest(prompt, new_tokens - sample, sampling=Sampling(1, (row, sample)))
        for row, prompt in enumerate(prompts)
        for sample in range(2)
    ]
    groups, record = grouped(requests, 2), partial(graphs.record, strict=True)
    with without_training(engine.model):
        decoder = Decoder(engine, [], cache_budget(engine), max_slots=len(groups), lanes=2, record=record)
        list(decoder.answer(groups, token_budget(engine), lambda: None))
        expected = engine.forward([TokenSequence.answering(one.prompt, one.answer) for one in requests]).logprobs.cpu()
    found = torch.tensor([logprob for request in requests for logprob in request.logprobs])
    return float((found - expected).norm() / (expected - expected.mean()).norm().clamp(min=1e-3))


def _reason(error: Exception, optimizations: list[Optimization]) -> str:
    _raise_if_out_of_memory(error)
    log.info("With %s", ", ".join(optimizations), exc_info=error)
    return f"failed at start-up with {type(error).__name__}: {first_line(error)[:60]}"


def _compile_on_full_pack(engine: Engine, workload: Workload) -> None:
    """Inductor tunes each kernel for the sizes of its first call, so that call is a step's largest micro-batch."""
    groups = [[forward_request(sequence)] for sequence in workload.sequences]
    costs = engine.token_costs(groups)
    batches = engine.schedule(groups, workload.token_budget, may_hoist_prefix=False).batches
    largest = max(batches, key=lambda batch: sum(costs[index] for index in batch))
    engine.forward([workload.sequences[index] for index in largest]).logprobs.sum().backward()


def _raise_if_out_of_memory(error: BaseException) -> None:
    """The compiler wraps that error in its own, and cuBLAS and Triton, which allocate outside torch, have theirs."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    if any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
        raise torch.OutOfMemoryError(first_line(error)) from error


def _can_compile(device: torch.device) -> bool:
    try:
        return bool(torch.compile(lambda zeros: zeros.cos() + 1)(torch.zeros(8, device=device)).all())
    except Exception as error:
        _raise_if_out_of_memory(error)
        log.warning("Cannot compile: %s", first_line(error))
        return False


def _forward_backward(engine: Engine, sharded: bool) -> _Result:
    sequences, model = _test_sequences(engine.model.config.get_text_config().vocab_size), engine.model
    weights = [weight for weight in model.parameters() if weight.requires_grad and torch.is_grad_enabled()]
    has_prefix = "sharedPrefix" in engine.optimizations and not sharded
    model.zero_grad()
    chunk_tokens, engine.chunk_tokens = engine.chunk_tokens, _CHUNK_TOKENS
    try:
        prefix = engine.prefill_prefix(numpy.array(sequences[0].tokens[: _PREFIX * has_prefix]))
        losses = -engine.forward(sequences, prefix).logprobs
        if weights:
            losses.mean().backward()
            prefix.backward()
        samples = [_subsample(weight.grad) for weight in weights if weight.grad is not None]
        return _Result(losses.detach(), torch.cat([losses.new_zeros(1), *samples]))
    finally:
        engine.chunk_tokens = chunk_tokens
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
