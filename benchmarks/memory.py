"""The plan's estimate of a step's tensors, against the peak that torch's allocator saw in real steps.

It uses a GPU if there is one. On a CPU it runs fp32, and bf16 as a GPU would.
"""

import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from slurmtune_trainer import models
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.job import Job
from slurmtune_trainer.planning.memory import Layout, tensor_bytes
from slurmtune_trainer.train import fitting
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.objectives import NextToken
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks
from support.stages import Stages
from support.tiny import make_model, text_rows, write_jsonl

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Qwen3's proportions, small enough for a CPU that has to emulate bf16.
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 32, "num_attention_heads": 8, "vocab_size": 8000}
CASES = [
    ("lora", "adamw", False),
    ("lora", "adamw", True),
    ("qlora", "adamw", True),
    ("full", "adamw", False),
    ("full", "adamw", True),
    ("full", "adamw8bit", True),
]


def allocated_peak(work):
    """The most bytes in use during `work`, beyond those in use before it."""
    if DEVICE.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)).item()


def compare(folder, dtype, method, optimizer, recompute):
    models.precision = fitting.precision = lambda _: dtype
    recipe = {"task": "pretrain", "method": method, "data": {"maxLength": 256}}
    stages = Stages(folder, folder / "model", folder / "rows.jsonl", training={"optimizer": optimizer}, **recipe)
    stages.run("prepare")
    prepared, layout = stages.workspace.pinned(), Layout(False, 1024, recompute)
    objective, ranks = NextToken(Tokens(Path(prepared.tokens_path))), Ranks(Job(stages.order("train"), print), DEVICE)
    model = fitting.trainable_model(prepared, layout, ranks, 0)
    weights = sum(weight.nbytes for weight in model.parameters())  # a CPU maps them from their file

    def two_steps():
        learner = Learner(Passes(model, layout, ranks, lambda: None), objective, prepared.recipe, 2)
        for _ in range(2):
            learner.learn(objective.pieces(range(4)))

    measured, estimate = weights + allocated_peak(two_steps), tensor_bytes(prepared, layout, 1, dtype.itemsize)
    case = f"{dtype} {method} {optimizer}{' recomputed' * recompute}"
    print(f"{case:48} {estimate / 2**20:7.0f} {measured / 2**20:9.0f} {estimate / measured:6.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model", model_type="qwen3", num_hidden_layers=8, initializer_range=0.02, **SHAPE)
        write_jsonl(folder / "rows.jsonl", text_rows(2000))
        print(f"{'MiB on ' + DEVICE.type:48} {'planned':>7} {'measured':>9} {'ratio':>6}")
        for dtype in [torch.bfloat16, torch.float32]:
            for case in CASES:
                compare(folder, dtype, *case)
