"""The answers to one prompt compute it once, however many micro-batches they fill."""

import random
from contextlib import closing

import pytest

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.tasks.base import Sample
from slurmtune_trainer.training.batch_scheduler import BatchScheduler
from support.engines import VOCABULARY, assert_same_step, one_step, tiny_model

SHARING = ["packing", "sharedPrefix", "lastLayer"]


def answers(system, prompt, sizes, seed=0):
    """A group of each size, whose prompts start alike for `system` tokens."""
    draw = random.Random(seed)

    def tokens(count):
        return draw.choices(range(VOCABULARY), k=count)

    start = tokens(system)
    prompts = [start + tokens(prompt) for _ in sizes]
    return [
        Sample([TokenSequence.answering(prompts[group], tokens(draw.randint(4, 9)))], group=group)
        for group, size in enumerate(sizes)
        for _ in range(size)
    ]


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(tiny_model("llama"))) as engine:
        engine.configure(SHARING)
        yield engine


def schedules_of(engine, samples, budget, may_hoist=True):
    scheduler = BatchScheduler(engine, samples, budget, may_hoist_prefix=may_hoist)
    return scheduler.schedules(list(range(len(scheduler.costs))))


@pytest.mark.parametrize(
    ("system", "prompt", "budget", "may_hoist", "hoisted"),
    [
        (0, 30, 50, True, [29, 29, 0]),
        (0, 30, 50, False, [0]),
        (0, 30, 1000, True, [0]),
        (100, 2, 60, True, [100]),  # each group would compute the long system prompt again
    ],
)
def test_a_prompt_is_hoisted_where_that_computes_less(engine, system, prompt, budget, may_hoist, hoisted):
    schedules = schedules_of(engine, answers(system, prompt, [8, 8, 1]), budget, may_hoist)
    assert [len(schedule.prefix_tokens) for schedule in schedules] == hoisted


@pytest.mark.parametrize("seed", range(20))
def test_each_sample_is_in_one_micro_batch_and_starts_with_its_prefix(engine, seed):
    draw = random.Random(seed)
    samples = answers(draw.choice([0, 10, 60]), draw.randint(1, 50), draw.choices(range(1, 9), k=4), seed)
    schedules = schedules_of(engine, samples, draw.choice([0, 30, 60, 120]))
    placed = [(index, one.prefix_tokens.tolist()) for one in schedules for batch in one.batches for index in batch]
    assert sorted(index for index, _ in placed) == list(range(len(samples)))
    assert all(samples[index].sequences[0].tokens[: len(prefix)] == prefix for index, prefix in placed)


@pytest.mark.parametrize(("family", "checkpointed"), [("llama", 0), ("gemma3", 1), ("lfm2", 0)])
def test_several_hoisted_prompts_give_the_gradients_of_the_plain_path(family, checkpointed):
    model, samples = tiny_model(family), answers(0, 30, [8, 8, 1])
    plain = one_step(model, [], samples=samples)
    assert_same_step(one_step(model, SHARING, 50, checkpointed, samples=samples), plain)
