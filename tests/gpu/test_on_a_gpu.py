"""What only a GPU really shows. Without one, the same code runs at tiny size, in emulated bf16."""

import os
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from slurmtune_trainer.engine import attention, optimizations
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.metrics import evaluator
from slurmtune_trainer.modeling import device, driver
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning import plan
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.training import gpu_monitor
from support.engines import assert_same_step, one_step, tiny_model, varlen_on_a_cpu
from support.memory import DEVICE, planned_and_measured, qwen3_shaped
from support.ranks import joins_a_group_even_alone
from support.stages import Stages
from support.tiny import make_model

CUDA = DEVICE.type == "cuda"
JOB_SPEC = {"gpus": int(CUDA), "evaluation": {"prompts": 4, "maxNewTokens": 6}}
KERNELS = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "fusedLora", "flashAttention"]
GENTLE = {"initializer_range": 0.05, "hidden_size": 64, "intermediate_size": 128}  # bf16 is chaos on larger weights
needs_a_gpu = pytest.mark.skipif(not CUDA, reason="a CPU cannot show this")
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    if not CUDA:
        monkeypatch.setattr(device, "has_bf16", lambda _: True)
        monkeypatch.setattr(attention, "varlen_attn", varlen_on_a_cpu)
        # The same graphs and guards. Tracing their backward pass and building their C++ takes minutes.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
        for module in (plan, evaluator):
            monkeypatch.setattr(
                module, "optimizations_for", lambda a, _, **b: optimizations.optimizations_for(a, "bf16 gpu", **b)
            )


def bf16_model(family, **options):
    return tiny_model(family, device=DEVICE, dtype=torch.bfloat16, **GENTLE | options)


@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3", "phi3"])
def test_the_kernels_follow_the_plain_path_in_bf16(as_on_a_gpu, family, adapter):
    model = bf16_model(family, adapter=adapter)
    plain = one_step(model, [])
    for budget, checkpointed_share in [(10**6, 0), (48, 0.5)]:
        assert_same_step(one_step(model, KERNELS, budget, checkpointed_share), plain, tolerance=0.06)
    with closing(Engine(model)) as engine:
        assert check_parity(engine, KERNELS) == {}


@pytest.mark.parametrize("adapter", [True, False] if CUDA else [True])
@pytest.mark.extended
def test_compiled_layers_follow_the_plain_path_and_new_lengths_compile_nothing(as_on_a_gpu, adapter):
    model, everything = bf16_model("qwen3", adapter=adapter, num_hidden_layers=4), [*KERNELS, "compiledLayers"]
    torch.compiler.reset()
    with closing(Engine(model)) as engine:
        assert check_parity(engine, everything) == {}
    plain = one_step(model, [])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(one_step(model, everything, 48), plain, tolerance=0.06)
        assert_same_step(one_step(model, everything, checkpointed_share=1), plain, tolerance=0.06)


@pytest.mark.parametrize("method", ["lora", pytest.param("qlora", marks=needs_bitsandbytes), "full"])
def test_a_run_in_bf16_learns_with_every_optimization(as_on_a_gpu, tmp_path, alpaca, method, caplog):
    stages = Stages(tmp_path, make_model(tmp_path / "base", **GENTLE), alpaca, JOB_SPEC, method=method)
    report = stages.finish()
    assert "flashAttention" in report.plan.savings
    assert "Going without" not in caplog.text
    assert report.scores.tuned.loss < report.scores.base.loss - 0.05
    assert report.scores.prompts == 4


@pytest.mark.xdist_group("ranks")
def test_ranks_meet_stop_save_and_resume(tmp_path, model, alpaca):
    alone, grouped = (
        Stages(tmp_path / name, model, alpaca, {"gpus": int(CUDA)} if name == "a" else {}) for name in "ab"
    )
    alone.train()
    grouped.run("prepare")
    ranks, options = (
        min(max(torch.cuda.device_count(), 1), 2),
        {"before": joins_a_group_even_alone, "emulated": not CUDA},
    )
    assert grouped.train_on_ranks(ranks, 3, **options) == ["Stopped at step 3."] * ranks
    assert grouped.train_on_ranks(ranks, **options) == ["done"] * ranks
    assert grouped.losses == pytest.approx(alone.losses, abs=0.1)


@pytest.mark.parametrize(("method", "checkpointed_share"), [("lora", 0), ("lora", 0.5), ("full", 1)])
def test_the_plans_memory_is_near_the_peak(tmp_path, method, checkpointed_share):
    qwen3_shaped(tmp_path, 1024 if CUDA else 64, layers=4)
    planned, measured = planned_and_measured(
        tmp_path, Layout(Mesh(), 8192 if CUDA else 512, checkpointed_share), method
    )
    assert 0.85 < planned / measured < 1.3


@needs_a_gpu
def test_a_gpu_that_runs_out_of_memory_recovers_within_the_job(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(gpu_monitor, "_SAMPLE_SECONDS", 0.05)
    qwen3_shaped(tmp_path, 1024, layers=8)
    recipe = {"task": "pretrain", "method": "lora", "data": {"maxLength": 1024}, "training": {"batchSize": 8}}
    roomy, tight = (Stages(tmp_path / n, tmp_path / "model", tmp_path / "rows.jsonl", JOB_SPEC, **recipe) for n in "ab")
    roomy.run("prepare")
    torch.cuda.reset_peak_memory_stats()
    usage = roomy.run("train").usage
    assert usage.gpu_utilization > 0 and usage.power_watts > 10
    torch.cuda.empty_cache()
    share = torch.cuda.max_memory_allocated() / torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(0.6 * share)
    try:
        tight.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of GPU memory" in caplog.text
    assert tight.losses == pytest.approx(roomy.losses, abs=0.05)


@needs_a_gpu
def test_the_host_never_waits_for_the_gpu_within_a_step():
    model = bf16_model("qwen3")
    one_step(model, KERNELS, 48)  # libraries set themselves up at their first call
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses, _ = one_step(model, KERNELS, 48)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@needs_a_gpu
def test_nvml_names_the_gpu_and_a_driver_that_fits_this_torch():
    gpu = driver.find_gpu()
    assert (gpu.name, gpu.capability) == (torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))
    assert gpu.has_driver_for(torch.version.cuda)


NCCL_ALONE = """
from slurmtune_trainer.stages import doctor
with doctor._nccl_log() as log:
    import torch
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.all_reduce(torch.ones(8, device="cuda"))
    print(doctor.check_network(log.read_text(), 100, 2, uses_nccl=True).detail)
    torch.distributed.destroy_process_group()
"""


@needs_a_gpu
def test_doctor_reads_the_transport_from_nccls_own_log():
    over_tcp = os.environ | {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
    assert b"NCCL uses TCP sockets" in subprocess.check_output([sys.executable, "-c", NCCL_ALONE], env=over_tcp)
