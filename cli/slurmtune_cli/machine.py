"""Which of this machine's GPUs a run takes."""

import os
from collections import Counter
from typing import NamedTuple

from slurmtune_api.job_spec import Hardware
from slurmtune_api.placement import Resources


class Gpu(NamedTuple):
    name: str
    memory_bytes: int | None
    has_bf16: bool
    emulated: bool = False


def visible_gpus() -> list[Gpu]:
    """Reading their properties makes no CUDA context, so this process holds none of their memory."""
    import torch

    if not torch.cuda.is_available():
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Gpu(gpu.name, gpu.total_memory, bool(torch.version.hip) or gpu.major >= 8) for gpu in found]


def take(wanted: Resources) -> tuple[Hardware, str]:
    """The first GPUs, and a sentence that says so."""
    if not wanted.gpus:
        return Hardware(gpus=0), "Using the CPU, as resources.gpus is 0."
    if not (found := visible_gpus()):
        return Hardware(gpus=0), "Using the CPU, as torch finds no GPU."
    taken = found[: wanted.gpus]
    spreads = wanted.expert_parallel if len(taken) % (wanted.expert_parallel or 1) == 0 else None
    hardware = Hardware(
        gpus=len(taken),
        per_node=len(taken),
        strategy=wanted.strategy if len(taken) > 1 else "auto",
        expert_parallel=spreads,
        type=taken[0].name,
        memory_bytes=min(gpu.memory_bytes or 0 for gpu in taken) or None,
        has_bf16=all(gpu.has_bf16 for gpu in taken),
        emulated=taken[0].emulated,
    )
    names = ", ".join(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in taken).items())
    sentences = [f"Using {len(taken)} of {len(found)} GPU{'s' * (len(found) > 1)}: {names}."]
    if len(taken) != wanted.gpus or len(taken) < len(found):
        sentences.append(f"resources.gpus asks for {wanted.gpus}.")
    if spreads != wanted.expert_parallel:
        sentences.append(f"resources.expertParallel does not divide {len(taken)}, so the plan chooses it.")
    return hardware, " ".join(sentences)


def first_gpus(count: int) -> str:
    """For CUDA_VISIBLE_DEVICES. Scoring would spread a model over every GPU that it sees."""
    listed = os.getenv("CUDA_VISIBLE_DEVICES")
    return ",".join(listed.split(",")[:count] if listed else map(str, range(count)))
