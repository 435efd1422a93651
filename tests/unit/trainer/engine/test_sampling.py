"""Sampling against the softmax, and the sampler's log-probabilities against a forward pass."""

from contextlib import closing
from copy import deepcopy

import pytest
import torch
from transformers import TopPLogitsWarper

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine import continuous_batching, decode_step, generation, graphs
from slurmtune_trainer.engine.cache_size import CacheBudget, cache_bytes
from slurmtune_trainer.engine.continuous_batching import Decoder, GenerationRequest
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.generation import fill_answers
from slurmtune_trainer.engine.kv_cache import KvCache
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.engine.sampling import Sampling, draws, next_tokens
from support.engines import HYBRID_CASES, rows, tiny_model
from support.graphs import record_on_a_cpu

pytestmark = pytest.mark.slow
STOPS = list(range(0, 200, 13))
PROMPTS = [row.tokens for row in rows()[:3]] + [[7]]
TRAINING = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "fusedLora", "groupedExperts"]
GRAPHED = [*TRAINING, "decodeGraph"]
BOTH_PATHS = pytest.mark.parametrize("optimizations", [[], TRAINING], ids=["padded", "continuous"])
OTHERS = [pytest.param(name, marks=pytest.mark.extended) for name in ("qwen3", "mistral", "phi3", "granite", "gemma2")]


@pytest.fixture(autouse=True)
def graphs_on_a_cpu(monkeypatch):
    monkeypatch.setattr(graphs, "record", record_on_a_cpu)


def asked(prompts=PROMPTS, samples=3, limit=14, temperature=1):
    return [
        GenerationRequest(prompt, limit, sampling=Sampling(temperature, (0, 5, row, sample)))
        for row, prompt in enumerate(prompts)
        for sample in range(samples)
    ]


def answered(model, optimizations, requests, stops=STOPS, heartbeat=lambda: None):
    with closing(Engine(model)) as engine:
        engine.configure(optimizations, checkpointed_share=1)
        fill_answers(engine, requests, stops, heartbeat)
        assert engine.optimizations == optimizations
    return requests


def answers(requests):
    return [request.answer for request in requests]


def assert_logprobs_of_a_forward_pass(model, requests):
    parts = [(one.prompt + one.answer, [False] * len(one.prompt) + [True] * len(one.answer)) for one in requests]
    with closing(Engine(model)) as engine, torch.no_grad():
        expected = engine.forward([TokenSequence(*part) for part in parts]).logprobs
    assert [logprob for one in requests for logprob in one.logprobs] == pytest.approx(expected.tolist(), abs=2e-4)


def assert_frequencies(tokens, probabilities):
    """Pearson's statistic is within four of its deviations, with the rare tokens pooled."""
    found, expected = torch.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not found[probabilities == 0].any()
    rare = expected < 5
    found, expected = (torch.cat([counts[~rare], counts[rare].sum()[None]]) for counts in (found, expected))
    statistic, freedom = ((found - expected) ** 2 / expected.clamp(min=1)).sum(), len(found) - 1
    assert freedom > 2
    assert statistic < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 1), (1.3, 0.7)])
def test_frequencies_are_those_of_the_softmax_over_keys_and_over_positions(temperature, top_p):
    logits = 1.5 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    logits[0, [0, 255, 256, 599]] = -torch.inf
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0]
    samplings = [Sampling(temperature, (1, key), top_p) for key in range(100) for _ in range(100)]
    drawn = torch.from_numpy(draws(samplings, list(range(100)) * 100))
    tokens, logprobs = next_tokens(logits.expand(len(drawn), -1), drawn, "top_p" if top_p < 1 else "sample")
    assert_frequencies(tokens, expected)
    torch.testing.assert_close(logprobs, (logits / temperature).log_softmax(-1)[0, tokens])


def test_a_token_of_no_probability_is_not_drawn_even_by_the_extreme_numbers():
    logits = torch.tensor([[-torch.inf, 0.3, 0.1, -torch.inf]] * 2)
    drawn = torch.tensor([[1, 1, 0], [1, 1, 1 - 2**-53]], dtype=torch.float64)
    assert next_tokens(logits, drawn, "sample")[0].tolist() == [1, 2]


def test_a_models_second_tokens_have_the_frequencies_of_its_softmax():
    model, temperature = tiny_model("llama").eval(), 0.8
    requests = answered(model, TRAINING, asked([[7, 8]], 1500, limit=2, temperature=temperature), stops=[])
    with torch.no_grad():
        logits = model(torch.tensor([[7, 8, first] for first in range(200)])).logits
    first, second = (logits[0, 1] / temperature).softmax(-1), (logits[:, 2] / temperature).softmax(-1)
    assert_frequencies(torch.tensor(answers(requests))[:, 1], first @ second)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt_oss", *HYBRID_CASES, *OTHERS])
def test_every_path_gives_the_same_samples_with_the_logprobs_of_a_forward_pass(family, monkeypatch):
    monkeypatch.setattr(continuous_batching, "_MIN_ENTRIES", 16)  # so that the cache grows
    model = tiny_model(family)
    padded = answered(model, [], asked())
    assert len({tuple(answer) for answer in answers(padded)}) > len(PROMPTS) and len(set(map(len, answers(padded)))) > 2
    # On a CPU the experts are a loop on the host.
    for optimizations in [TRAINING] + [GRAPHED] * (family not in ("gpt_oss", "qwen3_next")):
        requests = answered(model, optimizations, asked())
        assert answers(requests) == answers(padded)
        assert_logprobs_of_a_forward_pass(model, requests)
    assert_logprobs_of_a_forward_pass(model, padded)


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.extended)])
def test_an_answer_does_not_depend_on_what_runs_beside_it(family, monkeypatch):
    def mixed():
        cut = GenerationRequest(PROMPTS[1], 9, sampling=Sampling(0.7, (-1, 2**63), top_p=0.6))
        return [*asked(PROMPTS[:1], 5), *asked(PROMPTS[1:], 2, limit=7), cut, GenerationRequest(PROMPTS[0], 5)]

    model = tiny_model(family)
    alone = [answered(model, TRAINING, [request])[0].answer for request in mixed()]
    assert answers(answered(model, TRAINING, mixed()[::-1])) == alone[::-1]
    monkeypatch.setattr(generation, "cache_budget", lambda _: CacheBudget(200, token_bytes=1, sample_bytes=0))
    assert answers(answered(model, GRAPHED, mixed())) == alone


def test_a_prompts_samples_share_its_prefill_and_its_cache_which_the_plan_bounds(monkeypatch):
    model, seen, held, real = tiny_model("llama"), [], [], Decoder.decode

    def decode(decoder):
        ended = real(decoder)
        held.append(sum(part.nbytes for parts in decoder._cache.layers.values() for part in parts))
        return ended

    monkeypatch.setattr(Decoder, "decode", decode)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    answered(model, ["packing"], asked([[3] * 300, [4] * 300], samples=8, limit=6), stops=[])
    assert seen == [600] + [16] * 5
    with closing(Engine(model)) as engine:
        token_bytes = generation.cache_budget(engine).token_bytes
    planned = cache_bytes(token_bytes, prompts=2, prompt_tokens=300, samples=8, new_tokens=6)
    assert max(held) == planned < 16 * 306 * token_bytes / 6


def test_long_answers_take_a_few_graphs_and_the_host_looks_once_in_eight_tokens(monkeypatch):
    recorded, waits, real = [], [], decode_step.DecodeStep.run
    monkeypatch.setattr(graphs, "record", lambda step: recorded.append(1) or record_on_a_cpu(step))
    monkeypatch.setattr(decode_step.DecodeStep, "run", lambda *given: waits.append(1) or real(*given))
    model = tiny_model("llama")
    requests = answered(model, GRAPHED, asked(PROMPTS[:2], samples=4, limit=65), stops=[])
    assert (len(recorded), len(waits)) == (2, 8)
    assert_logprobs_of_a_forward_pass(model, requests)


@pytest.mark.parametrize("optimizations", [[], GRAPHED], ids=["padded", "continuous"])
def test_each_call_sees_the_weights_as_they_are_now(optimizations):
    model = tiny_model("llama")
    with closing(Engine(model)) as engine:
        engine.configure(optimizations)
        fill_answers(engine, before := asked(limit=5), STOPS, lambda: None)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = 3 * weight.data
        fill_answers(engine, after := asked(limit=5), STOPS, lambda: None)
    assert answers(after) != answers(before)
    assert_logprobs_of_a_forward_pass(model, after)


@BOTH_PATHS
def test_abandoned_work_leaves_the_model_and_the_random_state_as_they_were(optimizations):
    model, beats = tiny_model("llama", attention_dropout=0.5), iter(range(5))
    expected = answers(answered(model, optimizations, asked()))
    settings, state = deepcopy(model.get_base_model().generation_config), torch.get_rng_state()
    with pytest.raises(IndexError):
        answered(model, optimizations, requests := asked(), heartbeat=lambda: next(beats, None) is None and [][0])
    assert all(module.training for module in model.modules()) and torch.is_grad_enabled()
    assert model.get_base_model().generation_config == settings
    assert torch.equal(torch.get_rng_state(), state)
    assert answers(answered(model, optimizations, requests)) == expected


def test_samples_that_do_not_fit_beside_each_other_run_apart(monkeypatch):
    model, real = tiny_model("llama"), KvCache.resize
    expected = answers(answered(model, TRAINING, asked(samples=4, limit=4)))

    def resize(cache, shape):
        if shape.rows > 2:
            raise torch.OutOfMemoryError
        real(cache, shape)

    monkeypatch.setattr(KvCache, "resize", resize)
    assert answers(answered(model, TRAINING, asked(samples=4, limit=4))) == expected


def test_the_check_at_start_up_drops_a_graph_that_is_wrong_or_cannot_be_captured(monkeypatch):
    with closing(Engine(tiny_model("llama"))) as engine:
        assert check_parity(engine, ["packing", "decodeGraph"]) == {}
        monkeypatch.setattr(graphs, "record", lambda step, strict: step() or (lambda: None))
        assert "other log-probabilities" in check_parity(engine, ["packing", "decodeGraph"])["decodeGraph"]
        assert engine.optimizations == ["packing"]
    monkeypatch.setattr(graphs, "record", record_on_a_cpu)
    with closing(Engine(tiny_model("qwen3_moe"))) as engine:
        assert "CaptureError" in check_parity(engine, ["packing", "decodeGraph"])["decodeGraph"]
        engine.configure(["packing", "decodeGraph"])  # as if only a later shape failed
        fill_answers(engine, requests := asked(limit=4), STOPS, lambda: None)
        assert engine.optimizations == ["packing"]
    assert_logprobs_of_a_forward_pass(engine.model, requests)


@BOTH_PATHS
def test_no_requests_are_no_work_and_bad_ones_are_refused(optimizations):
    model = tiny_model("llama")
    assert answered(model, optimizations, []) == []
    for request in (GenerationRequest([], 3), GenerationRequest([1], 0)):
        with pytest.raises(ValueError, match="needs a prompt"):
            answered(model, optimizations, [request])
    with pytest.raises(ValueError, match="above 0"):
        Sampling(0, (1,))
