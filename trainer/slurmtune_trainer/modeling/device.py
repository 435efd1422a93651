"""The device that a rank computes on, and its precision."""

import os
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray

from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.modeling.driver import explain_cuda_failure
from slurmtune_trainer.modeling.mesh import RankInfo


def choose_device(spec: JobSpec, rank_info: RankInfo) -> torch.device:
    if not spec.cuda:
        if cpus := spec.cpus_per_rank:
            # The nodes of a test cluster may all be one machine, with fewer cores than they claim.
            torch.set_num_threads(max(1, min(cpus, (os.cpu_count() or 1) // rank_info.world_size)))
        return torch.device("cpu")
    if torch.cuda.device_count() <= rank_info.local_rank:
        raise StageError(
            Exit.NO_GPU,
            f"torch {torch.__version__} finds no GPU for this task. Check that the profile's runtime has a CUDA "
            "build of torch that fits the node's driver. On a test cluster, set gpus.emulated in the profile.",
        )
    # NVML counts GPUs under any driver, and a compatibility package can make an old one do. So CUDA is tried.
    try:
        torch.cuda.set_device(rank_info.local_rank)
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if known := explain_cuda_failure(error, torch.version.cuda or "", spec.runtime):
            raise known from error
        raise
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for every sequence length
    return torch.device("cuda", rank_info.local_rank)


@cache
def has_bf16(device: torch.device) -> bool:
    """In hardware, since emulated bf16 is many times slower than fp32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def precision(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bf16(device) else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def to_device(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """From pinned memory, so that the host need not wait for the GPU to catch up."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
