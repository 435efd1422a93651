"""Our decoding against Transformers' generate, one prompt at a time."""

from contextlib import closing

import pytest
import torch

from slurmtune_trainer.engine import generation
from slurmtune_trainer.engine.cache_size import CacheBudget
from slurmtune_trainer.engine.continuous_batching import Decoder, GenerationRequest, grouped
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from support.engines import FAMILIES, HYBRID_CASES, rows, tiny_model

pytestmark = pytest.mark.slow
STOPS, LIMIT = list(range(0, 200, 9)), 9
PROMPTS = [row.tokens for row in rows()] + [rows()[0].tokens[:length] for length in (1, 22, 22, 30)]


def one_by_one(model):
    settings = {"max_new_tokens": LIMIT, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    inputs = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row))} for row in PROMPTS]
    return [model.generate(**own, **settings)[0, own["input_ids"].shape[1] :].tolist() for own in inputs]


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRID_CASES])
def test_answers_are_those_of_generate_however_many_slots_there_are(family):
    model = tiny_model(family).eval()
    expected = one_by_one(model)
    assert len(set(map(len, expected))) > 1
    with closing(evaluation_engine(model)) as engine, torch.inference_mode():
        assert {"packing", "sharedPrefix"} <= set(engine.optimizations)
        assert ("lastLayer" in engine.optimizations) == (family != "lfm2")
        for slots, budget in [(1, 0), (4, 48), (50, 10**6)]:
            requests = [GenerationRequest(prompt, LIMIT) for prompt in PROMPTS]
            decoder = Decoder(engine, STOPS, CacheBudget(10**9, 1, 0), max_slots=slots)
            assert len(list(decoder.answer(grouped(requests, 1), budget, lambda: None))) == len(PROMPTS)
            assert [request.answer for request in requests] == expected


def test_a_gpu_that_runs_out_of_memory_goes_on_with_fewer_slots(monkeypatch):
    model, real, steps = tiny_model("llama").eval(), Decoder.decode, []

    def decode(decoder):
        steps.append(decoder.peak_slots)
        if len(steps) > 2 and decoder.peak_slots > 2:
            raise torch.OutOfMemoryError
        return real(decoder)

    monkeypatch.setattr(Decoder, "decode", decode)
    expected, requests = one_by_one(model), [GenerationRequest(prompt, LIMIT) for prompt in PROMPTS]
    with closing(evaluation_engine(model)) as engine, torch.inference_mode():
        generation.fill_answers(engine, requests, STOPS, lambda: None)
    assert max(steps[2:]) > 2
    assert [request.answer for request in requests] == expected


@pytest.mark.parametrize("optimizations", [[], ["packing"]], ids=["padded", "continuous"])
def test_each_request_ends_at_its_own_limit_or_stop_string(optimizations):
    model = tiny_model("llama").eval()
    expected, limits = one_by_one(model), [LIMIT, 1, LIMIT] * 3
    requests = [GenerationRequest(prompt, limit) for prompt, limit in zip(PROMPTS, limits, strict=True)]
    longest = max(range(0, 9, 3), key=lambda index: len(expected[index]))
    requests[longest].is_complete, limits[longest] = lambda answer: len(answer) == 2, 2
    assert len(expected[longest]) > 2
    with closing(Engine(model)) as engine, torch.inference_mode():
        engine.configure(optimizations)
        generation.fill_answers(engine, requests, STOPS, lambda: None)
    assert [one.answer for one in requests] == [whole[:limit] for whole, limit in zip(expected, limits, strict=True)]
