"""The plan's memory estimate against measured peaks. On a CPU it runs fp32, and bf16 as a GPU would."""

import tempfile
from pathlib import Path

from slurmtune_trainer.modeling import device
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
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
HIDDEN, TOKENS = (1024, 8192) if DEVICE.type == "cuda" else (256, 1024)

if __name__ == "__main__":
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
