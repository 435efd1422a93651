"""The plan's estimate of a step's tensors, beside the peak that torch's allocator saw in real steps."""

from contextlib import closing
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.optimizations import optimizations_for
from slurmtune_trainer.modeling.device import precision
from slurmtune_trainer.planning.memory import tensor_bytes
from slurmtune_trainer.tasks.base import task_for
from slurmtune_trainer.training.layout import trainable_model
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.trainer import Trainer
from support.engines import one_rank
from support.stages import Stages
from support.tiny import make_model, text_rows, write_jsonl

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCKS = 4


def qwen3_shaped(folder, hidden, layers):
    """In Qwen3's proportions, with rows to pretrain on."""
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 32 * hidden}
    heads = {"num_attention_heads": 8, "head_dim": hidden // 8}
    make_model(folder / "model", model_type="qwen3", num_hidden_layers=layers, initializer_range=0.02, **sizes | heads)
    write_jsonl(folder / "rows.jsonl", text_rows(2000))


def planned_and_measured(folder, layout, method, optimizer="adamw"):
    recipe = {"task": "pretrain", "method": method, "data": {"maxLength": layout.token_budget // BLOCKS}}
    stages = Stages(folder, folder / "model", folder / "rows.jsonl", training={"optimizer": optimizer}, **recipe)
    stages.run("prepare")
    prepared = stages.workspace.load_prepared()
    task, ranks = task_for(prepared.recipe), one_rank(DEVICE)
    task.setup(TokenizedData(Path(prepared.tokens_path)), None)
    model = trainable_model(prepared, layout, ranks.device, 0)
    weights = sum(weight.nbytes for weight in model.parameters())  # a CPU maps them from their file
    device = "bf16 gpu" if DEVICE.type == "cuda" else "fp32 gpu"

    def two_steps():
        with closing(Engine(model)) as engine:
            engine.configure(optimizations_for(prepared.shape.unsupported, device, adapter=method != "full").used)
            trainer = Trainer(MicroBatchRunner(engine, layout, ranks, lambda: None), task, 2)
            for _ in range(2):
                trainer.train_step(task.samples(range(BLOCKS)))

    return tensor_bytes(prepared, layout, precision(DEVICE).itemsize), weights + _allocated_peak(two_steps)


def _allocated_peak(work):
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
