"""What selective checkpointing keeps, and what it computes again."""

from contextlib import closing

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from slurmtune_trainer.engine import selective_checkpointing
from slurmtune_trainer.engine.engine import Engine
from support.engines import rows, tiny_model


@pytest.mark.slow
def test_it_keeps_less_and_repeats_no_wide_product():
    model, kept, flops = tiny_model("llama", adapter=False, hidden_size=512, intermediate_size=1024), [], []
    with closing(Engine(model)) as engine:
        for share, selective in [(0, False), (1, True), (1, False)]:
            engine.configure(["packing"], share, selective=selective)
            with profile(profile_memory=True) as profiler:
                scores = engine.forward(rows())
            kept.append(sum(event.self_cpu_memory_usage for event in profiler.key_averages()))
            with FlopCounterMode(display=False) as counter:
                scores.logprobs.sum().backward()
            flops.append(counter.get_total_flops())
    assert kept[2] < kept[1] < 0.75 * kept[0]
    assert flops[0] == flops[1] < flops[2]


def test_a_product_that_the_model_changes_in_place_is_computed_again():
    inputs, weight = torch.randn(3, 512, requires_grad=True), torch.randn(512, 4) / 20

    def forward(values):
        return (values @ weight).add_(1).sin()

    expected = torch.autograd.grad(forward(inputs).sum(), inputs)
    found = torch.autograd.grad(selective_checkpointing.checkpointed(forward, inputs).sum(), inputs)
    torch.testing.assert_close(found, expected)
