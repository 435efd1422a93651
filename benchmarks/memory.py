"""The plan's memory estimate against traced steps of big models, and against the allocator's peak for a small one."""

import argparse
import tempfile
from pathlib import Path

from slurmtune_api.units import GIB
from slurmtune_trainer.modeling import device
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout, choose_layout, tensor_bytes
from support.memory import DEVICE, planned_and_measured, qwen3_shaped

CASES = [
    ("lora", "adamw", 0),
    ("lora", "adamw", 0.5),
    ("lora", "adamw", 1),
    ("qlora", "adamw", 1),
    ("full", "adamw", 0),
    ("full", "adamw", 1),
    ("full", "adamw8bit", 1),
]
HIDDEN, TOKENS = (1024, 8192) if DEVICE.type == "cuda" else (384, 1024)


def against_traces():
    from support.big_models import USUAL, gpus, inputs_of
    from support.traces import traced_peak

    print("| Model | Method | GPUs | Mesh | Micro-batch | Checkpointed | Estimate, GiB | Traced, GiB | Ratio |")
    print("|---" * 9 + "|")
    for (name, method), (count, kind) in USUAL.items():
        inputs = inputs_of(name, method, 256)
        layout = choose_layout(inputs, gpus(count, kind))
        planned, traced = tensor_bytes(inputs, layout, 2) / GIB, traced_peak(inputs, layout) / GIB
        checkpointed = f"{layout.checkpointed_share:.0%}{', selectively' * layout.selective}"
        setting = f"{count} {kind} | {', '.join(map(str, layout.mesh))} | {layout.token_budget:,} | {checkpointed}"
        print(f"| {name} | {method} | {setting} | {planned:.1f} | {traced:.1f} | {planned / traced:.2f} |", flush=True)


def against_the_allocator():
    """On a CPU it runs fp32, and bf16 as a GPU would."""
    with tempfile.TemporaryDirectory() as name:
        qwen3_shaped(folder := Path(name), HIDDEN, layers=8)
        print(f"{'MiB on ' + DEVICE.type:40} {'planned':>7} {'measured':>9} {'ratio':>6}")
        for bf16 in [True] if DEVICE.type == "cuda" else [True, False]:
            device.has_bf16 = lambda _, bf16=bf16: bf16
            for method, optimizer, checkpointed_share in CASES:
                planned, measured = planned_and_measured(
                    folder, Layout(Mesh(), TOKENS, checkpointed_share), method, optimizer
                )
                case = f"{'bf16' if bf16 else 'fp32'} {method} {optimizer}, {checkpointed_share:.0%} recomputed"
                print(f"{case:40} {planned / 2**20:7.0f} {measured / 2**20:9.0f} {planned / measured:6.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", action="store_true", help="trace the big models, which needs no GPU")
    against_traces() if parser.parse_args().traces else against_the_allocator()
