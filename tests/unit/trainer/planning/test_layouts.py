"""Which layout the plan takes for today's models, and what it says of it."""

import re

import pytest

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning import memory
from slurmtune_trainer.planning.advice import batch_warnings, explain
from slurmtune_trainer.planning.checks import check_training_fits
from slurmtune_trainer.planning.meshes import meshes
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.planning.step_time import step_time
from support.big_models import gpus, inputs_of

pytestmark = pytest.mark.slow
MIXTURE = "Qwen3-30B-A3B"


def further(*case):
    """Each model and method takes seconds to trace."""
    return pytest.param(*case, marks=pytest.mark.extended)


def summary(layout):
    kind = "selective" if layout.selective else "full"
    return tuple(layout.mesh), kind if layout.checkpointed_share else "none"


@pytest.mark.parametrize(
    ("name", "method", "count", "kind", "batch", "mesh", "checkpointing"),
    [
        ("Llama-3.1-8B", "lora", 1, "H100", 32, (1, 1, 1), "none"),
        ("Llama-3.1-8B", "lora", 16, "H200", 256, (16, 1, 1), "none"),
        ("Llama-3.1-8B", "full", 8, "H200", 256, (1, 8, 1), "none"),
        ("Llama-3.1-8B", "full", 16, "B200", 256, (2, 8, 1), "none"),
        ("Llama-3.1-8B", "full", 64, "H100", 1024, (8, 8, 1), "selective"),
        ("Qwen3-32B", "lora", 1, "H100", 32, (1, 1, 1), "full"),
        ("Qwen3-32B", "lora", 8, "H100", 256, (1, 8, 1), "none"),
        further("Qwen3-32B", "full", 8, "H100", 256, (1, 8, 1), "full"),
        further("Qwen3-32B", "full", 8, "H200", 256, (1, 8, 1), "none"),
        (MIXTURE, "lora", 1, "H200", 32, (1, 1, 1), "none"),
        (MIXTURE, "lora", 8, "H100", 32, (1, 8, 8), "none"),
        (MIXTURE, "lora", 16, "H200", 256, (16, 1, 1), "none"),
        further(MIXTURE, "full", 8, "H100", 256, (1, 8, 8), "full"),
        further("gpt-oss-20b", "lora", 8, "H100", 256, (8, 1, 1), "none"),
        further("gpt-oss-20b", "full", 8, "H200", 64, (1, 8, 8), "none"),
        further("Qwen3.5-9B", "lora", 1, "H100", 32, (1, 1, 1), "none"),
        further("Qwen3.5-9B", "full", 16, "B200", 256, (2, 8, 1), "none"),
    ],
)
def test_the_usual_runs(name, method, count, kind, batch, mesh, checkpointing):
    inputs, hardware = inputs_of(name, method, batch), gpus(count, kind)
    layout = memory.choose_layout(inputs, hardware)
    assert summary(layout) == (mesh, checkpointing)
    assert layout.token_budget >= 2048
    assert memory.gpu_bytes(inputs, layout, hardware) < (1 if checkpointing == "full" else 0.91) * hardware.memory_bytes


@pytest.mark.extended
def test_qlora_of_a_small_model_on_one_gpu():
    inputs, hardware = inputs_of("Qwen2.5-0.5B", "qlora", 4, rows=64, training={"maxSteps": 10}), gpus(1, "L4")
    layout = memory.choose_layout(inputs, hardware)
    assert (summary(layout), batch_warnings(inputs, hardware)) == (((1, 1, 1), "none"), [])
    assert "compiledLayers" in optimizations_of(inputs, hardware, layout).skipped


@pytest.mark.extended
def test_pretraining_on_two_nodes_shards_within_each_and_takes_one_micro_batch():
    blocks = {"task": "pretrain", "mean": 1024, "longest": 1024, "answers": 1, "training": {"maxSteps": 10_000}}
    inputs, hardware = inputs_of("Qwen2-1.5B", "full", 256, **blocks), gpus(16, "B200", strategy="fsdp")
    layout = memory.choose_layout(inputs, hardware)
    assert (layout, batch_warnings(inputs, hardware)) == (memory.Layout(Mesh(2, 8), 16 * 1024, 0), [])
    assert "compiledLayers" in optimizations_of(inputs, hardware, layout).used


@pytest.mark.parametrize("batch", [40, 80])
@pytest.mark.extended
def test_full_tuning_of_32b_on_five_gpus(batch):
    inputs, hardware = inputs_of("Qwen3-32B", "full", batch), gpus(5, "H200")
    layout = memory.choose_layout(inputs, hardware)
    assert (summary(layout), batch_warnings(inputs, hardware)) == (((1, 5, 1), "full"), [])
    assert explain(inputs, hardware, layout).startswith("A whole copy needs 58")


def test_function_calling_on_16_h200s_is_compiled_and_told_to_use_larger_batches():
    inputs, hardware = inputs_of("Qwen3-32B", mean=300), gpus(16, "H200")
    layout = memory.choose_layout(inputs, hardware)
    assert summary(layout) == ((16, 1, 1), "none")
    assert "compiledLayers" in optimizations_of(inputs, hardware, layout).used
    (warning,) = batch_warnings(inputs, hardware)
    batch, count = map(int, re.search(r"training.batchSize to (\d+), or resources.gpus to (\d+)\.", warning).groups())
    assert (batch, count) == (128, 4)
    assert not batch_warnings(inputs_of("Qwen3-32B", "lora", batch, mean=300), hardware)
    assert not batch_warnings(inputs, gpus(count, "H200"))


def test_idle_gpus_are_named_however_short_the_run():
    (warning,) = batch_warnings(inputs_of("Llama-3.1-8B", "lora", 3, rows=9), gpus(8, "H100"))
    assert warning.startswith("Batches of 3 rows leave 5 of 8 GPUs idle.")


def test_full_tuning_of_8b_on_16_b200s_shards_though_a_copy_would_fit():
    inputs, hardware = inputs_of("Llama-3.1-8B", "full"), gpus(16, "B200")
    layout = memory.choose_layout(inputs, hardware)
    assert memory.choose_layout(inputs, gpus(16, "B200", strategy="ddp"))
    assert summary(layout) == ((2, 8, 1), "none")
    assert explain(inputs, hardware, layout).startswith("DDP would wait for an all-reduce of 29.9 GiB")


def test_without_nvlink_a_copy_on_each_gpu_is_worth_recomputing():
    inputs = inputs_of("Llama-3.1-8B", "lora", 64, longest=8192)
    assert summary(memory.choose_layout(inputs, gpus(4, "L40S"))) == ((4, 1, 1), "full")
    assert summary(memory.choose_layout(inputs, gpus(4, "L40S", type="A100"))) == ((1, 4, 1), "selective")


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"gpus": 0}, [(1, 1, 1)]),
        ({"gpus": 6}, [(6, 1, 1), (1, 6, 1), (1, 6, 2)]),
        ({"gpus": 16, "expert_parallel": 1}, [(16, 1, 1), (2, 8, 1), (1, 16, 1)]),
        ({"gpus": 16, "strategy": "fsdp"}, [(2, 8, 1), (2, 8, 8), (1, 16, 1), (1, 16, 8), (1, 16, 16)]),
        ({"gpus": 16, "strategy": "ddp"}, [(16, 1, 1)]),
        ({"gpus": 16, "expert_parallel": 16}, [(1, 16, 16)]),
        ({"gpus": 8, "nodes": 4, "expert_parallel": 2}, [(4, 2, 2), (2, 4, 2), (1, 8, 2)]),
        ({"gpus": 2, "nodes": 2, "expert_parallel": 1}, [(2, 1, 1), (1, 2, 1)]),
        ({"gpus": 9, "expert_parallel": 1}, [(9, 1, 1), (1, 9, 1)]),
    ],
)
def test_the_meshes(hardware, expected):
    assert meshes(inputs_of(MIXTURE).shape, Hardware(**hardware)) == expected


@pytest.mark.parametrize(
    ("name", "method", "spread", "said"),
    [
        ("Llama-3.1-8B", "lora", 2, "is no mixture of experts. Leave it out."),
        (MIXTURE, "lora", 6, "does not divide the 128 experts .* Set it to 2 or 4, or leave it out."),
        further(MIXTURE, "qlora", 2, "FSDP cannot shard qlora. Leave it out."),
    ],
)
def test_expert_parallelism_that_cannot_be_is_refused(name, method, spread, said):
    inputs = inputs_of(name, method)
    with pytest.raises(InputError, match=f"resources.expertParallel is {spread}, but .*{said}"):
        check_training_fits(inputs, gpus(12, "H100", expert_parallel=spread))
    check_training_fits(inputs, gpus(12, "H100", expert_parallel=1))


@pytest.mark.extended
def test_qlora_holds_a_mixture_in_a_third_of_the_memory():
    least = (memory.least_bytes(inputs_of(MIXTURE, method), gpus(1, "H100")) for method in ("lora", "qlora"))
    assert next(least) - next(least) > 2 * inputs_of(MIXTURE).shape.expert_parameters * 2 / 3


@pytest.mark.parametrize(
    ("name", "method", "count"), [("Llama-3.1-8B", "lora", 1), ("Llama-3.1-8B", "full", 16), (MIXTURE, "lora", 4)]
)
def test_running_out_of_memory_leads_by_steps_to_the_leanest_layout(name, method, count):
    inputs, hardware = inputs_of(name, method, 256), gpus(count, "H200")
    path = [memory.choose_layout(inputs, hardware)]
    while leaner := memory.leaner_layouts(inputs, hardware, path[-1]):
        path.append(leaner[0])
    sizes = [memory.gpu_bytes(inputs, layout, hardware) for layout in path]
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1] == memory.least_bytes(inputs, hardware)
    first, second, *_, last = (step_time(inputs, hardware, layout).total for layout in path)
    assert second < min(1.25 * first, last)
