"""What only a GPU shows, beyond the cases of doctor. Without one, the same code runs in emulated bf16."""

import os
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest
import torch

from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.parity_check import check_parity, decoding_error
from slurmtune_trainer.modeling import driver
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.training import gpu_monitor
from support import bf16_worker
from support.engines import assert_same_step, one_step, rows, tiny_model
from support.memory import DEVICE, planned_and_measured, qwen3_shaped
from support.ranks import joins_a_group_even_alone
from support.stages import Stages

CUDA = DEVICE.type == "cuda"
JOB_SPEC = {"gpus": int(CUDA), "evaluation": {"prompts": 4, "maxNewTokens": 6}}
KERNELS = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "fusedLora", "flashAttention"]
GENTLE = {"initializer_range": 0.05, "hidden_size": 64, "intermediate_size": 128}  # bf16 is chaos on larger weights
needs_a_gpu = pytest.mark.skipif(not CUDA, reason="a CPU cannot show this")


@pytest.fixture
def as_on_a_gpu():
    with nullcontext() if CUDA else bf16_worker.as_on_a_gpu():
        yield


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


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "qwen3_5_text", "lfm2"] if CUDA else ["llama"])
def test_replayed_decode_steps_follow_a_forward_pass_in_bf16(as_on_a_gpu, family):
    with closing(Engine(bf16_model(family))) as engine:
        assert check_parity(engine, ["packing", "sharedPrefix", "fusedLora", "decodeGraph"]) == {}
        # On a GPU, long enough that the cache grows and a second graph is captured.
        assert decoding_error(engine, [row.tokens for row in rows()], 150 if CUDA else 20) < 0.1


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
    assert_same_step(one_step(model, everything, checkpointed_share=1, selective=True), plain, tolerance=0.06)


@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="with several GPUs, the cases of doctor show this")
def test_a_run_stops_and_resumes_in_an_nccl_group_of_one(tmp_path, model, alpaca):
    alone, grouped = Stages(tmp_path / "a", model, alpaca, {"gpus": 1}), Stages(tmp_path / "b", model, alpaca)
    alone.train()
    grouped.run("prepare")
    options = {"before": joins_a_group_even_alone, "emulated": False}
    assert grouped.train_on_ranks(1, 3, **options) == ["Stopped at step 3."]
    assert grouped.train_on_ranks(1, **options) == ["done"]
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
