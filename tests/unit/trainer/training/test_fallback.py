"""Running out of GPU memory outside a step's passes. A CPU cannot be made to raise a GPU's error, so it is planted."""

import json

import pytest

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.training.fallback import saved_layout
from support.ranks import short_of_memory_in_the_check, short_of_memory_in_the_optimizer, short_of_memory_on_loading
from support.stages import Stages
from support.tiny import assert_same_weights

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.slow]


@pytest.fixture
def twins(tmp_path, model, alpaca):
    alone, two = (Stages(tmp_path / name, model, alpaca, method="full", training={"maxSteps": 3}) for name in "ab")
    alone.train()
    two.run("prepare")
    return alone, two


def test_one_rank_that_runs_out_in_the_parity_check_goes_on_leaner_in_the_same_job(twins):
    alone, two = twins
    assert two.train_on_ranks(2, None, "ddp", short_of_memory_in_the_check) == ["done"] * 2
    assert_same_weights(two.result, alone.result, exactly=False)


@pytest.mark.extended
def test_sharded_ranks_that_run_out_in_the_parity_check_leave_the_next_job_a_leaner_layout(twins):
    alone, two = twins
    assert "The next attempt" in two.train_on_ranks(2, None, "fsdp", short_of_memory_in_the_check)[0]
    assert two.train_on_ranks(2, None, "fsdp") == ["done"] * 2
    assert_same_weights(two.result, alone.result, exactly=False)


@pytest.mark.parametrize(
    "fault", [short_of_memory_in_the_optimizer, pytest.param(short_of_memory_on_loading, marks=pytest.mark.extended)]
)
def test_state_that_does_not_fit_is_sharded_and_nothing_else_is_given_up(twins, fault):
    alone, two = twins
    (scratch := two.workspace.scratch).mkdir(parents=True, exist_ok=True)
    as_released = {"sharded": False, "token_budget": 8192, "recompute": 0.0}
    (scratch / "layout-2-auto.json").write_text(json.dumps(as_released))
    assert saved_layout(scratch, Hardware(gpus=2)) == Layout(Mesh(replicate=2), 8192, 0)
    assert "The next attempt" in two.train_on_ranks(2, None, "auto", fault)[0]
    leaner = saved_layout(scratch, Hardware(gpus=2))
    assert leaner.mesh == Mesh(shard=2) and leaner.token_budget >= 4096 and not leaner.checkpointed_share
    assert two.train_on_ranks(2, None, "auto", fault) == ["done"] * 2
    assert_same_weights(two.result, alone.result, exactly=False)
