"""How a prediction's copies of the model are laid over the GPUs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.planning.prediction import place_copies
from support.predictions import prediction

CRAMPED = {"memoryBytes": round(1536.2 * 2**20), "emulated": True}  # CUDA's share, and a little


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), st.integers(1, 8), st.randoms())
def test_each_gpu_of_a_node_that_can_hold_a_copy_serves_exactly_one(nodes, needed, random):
    seats = [(f"node{node}", gpu) for node, gpus in enumerate(nodes) for gpu in range(gpus)]
    random.shuffle(seats)
    copies = place_copies(seats, needed)
    used = [(seats[rank][0], gpu) for rank, gpus in copies.items() for gpu in gpus]
    assert sorted(used) == sorted(seat for seat in seats if nodes[int(seat[0][-1])] >= needed)
    assert len(copies) == sum(gpus // needed for gpus in nodes)
    assert all(len(gpus) >= needed and seats[rank][1] == gpus[0] for rank, gpus in copies.items())


def test_prepare_refuses_a_copy_that_does_not_fit_in_a_node(tmp_path, model):
    stages = prediction(tmp_path, model, [{"prompt": "Oslo"}])
    assert "GPUs of a node" in stages.run("prepare", hardware=CRAMPED | {"gpus": 8}).plan.why
    for shape, advice in [
        ({"gpus": 1}, "Ask for"),
        ({"gpus": 8, "nodes": 8}, "Ask for"),
        ({"perNode": 1}, "Use method"),
    ]:
        with pytest.raises(InputError, match=f"in one node, and the run has 1 GPUs.* {advice}"):
            stages.run("prepare", hardware=CRAMPED | shape)
