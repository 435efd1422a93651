"""Our decoding against Transformers' generate, one prompt at a time."""

from contextlib import closing

import pytest
import torch

from slurmtune_trainer.engine import continuous_batching, generation
from slurmtune_trainer.engine.continuous_batching import GenerationRequest, decode_continuously
from slurmtune_trainer.metrics.evaluator import evaluation_engine
from support.engines import FAMILIES, rows, tiny_model

pytestmark = pytest.mark.slow
STOPS, LIMIT = list(range(0, 200, 9)), 9
PROMPTS = [row.tokens for row in rows()] + [rows()[0].tokens[:length] for length in (1, 22, 22, 30)]


def one_by_one(model):
    settings = {"max_new_tokens": LIMIT, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    inputs = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row))} for row in PROMPTS]
    return [model.generate(**own, **settings)[0, own["input_ids"].shape[1] :].tolist() for own in inputs]


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_those_of_generate_however_many_slots_there_are(family):
    model = tiny_model(family).eval()
    expected = one_by_one(model)
    assert len(set(map(len, expected))) > 1
    with closing(evaluation_engine(model)) as engine, torch.inference_mode():
        assert {"packing", "sharedPrefix", "lastLayer"} <= set(engine.optimizations)
        for slots, budget in [(1, 0), (4, 48), (50, 10**6)]:
            requests = [GenerationRequest(prompt, LIMIT) for prompt in PROMPTS]
            assert len(list(decode_continuously(engine, requests, STOPS, slots, budget, lambda: None))) == len(PROMPTS)
            assert [request.answer for request in requests] == expected


def test_a_gpu_that_runs_out_of_memory_goes_on_with_fewer_slots(monkeypatch):
    model, real, steps = tiny_model("llama").eval(), continuous_batching._decode_step, []

    def step(engine, cache, live):
        steps.append(len(live))
        if len(steps) > 2 and len(live) > 2:
            raise torch.OutOfMemoryError
        real(engine, cache, live)

    monkeypatch.setattr(continuous_batching, "_decode_step", step)
    expected, requests = one_by_one(model), [GenerationRequest(prompt, LIMIT) for prompt in PROMPTS]
    with closing(evaluation_engine(model)) as engine, torch.inference_mode():
        generation._generate_continuously(engine, requests, STOPS, lambda: None)
    assert max(steps[2:]) > 2
    assert [request.answer for request in requests] == expected
