"""What each optimization gives on a CPU: the same step again and again, each time with one more of them."""

import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import torch

import contenders
import workloads
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.micro_batches import CPU_TOKEN_BUDGET
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.tasks.base import Sample
from slurmtune_trainer.tasks.sft import Sft
from slurmtune_trainer.training.layout import trainable_model
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from slurmtune_trainer.training.trainer import Trainer
from support.engines import one_rank
from support.stages import Stages

ROUNDS = 4
PACKED = ["oneDnn", "packing", "sharedPrefix", "lastLayer"]
LADDER = {
    "the plain path": [],
    "oneDnn": PACKED[:1],
    "packing and sharedPrefix": PACKED[:3],
    "lastLayer": PACKED,
    "fusedLora": [*PACKED, "fusedLora"],
}


def climb(folder, *, one_tool_list):
    """Tokens a second on each rung, in each round."""
    rows = workloads.xlam_rows(folder / "rows.jsonl", one_tool_list=one_tool_list)
    stages = Stages(folder, workloads.SMOLLM2, rows, training={"batchSize": 4})
    stages.run("prepare")
    prepared, layout = stages.workspace.load_prepared(), Layout(Mesh(), CPU_TOKEN_BUDGET, 0)
    ranks, speeds = one_rank(torch.device("cpu")), defaultdict(list)
    sequences = contenders.sequences_by_step(prepared)[0]
    with closing(Engine(trainable_model(prepared, layout, ranks.device, 2))) as engine:
        trainer = Trainer(MicroBatchRunner(engine, layout, ranks, lambda: None), Sft(prepared.recipe), 1)
        for title, optimizations in [*LADDER.items()] * ROUNDS:
            engine.configure(optimizations)
            began = time.perf_counter()
            samples = [Sample([sequence]) for sequence in sequences]
            trainer._accumulate_gradients(samples, trainer.task.loss_divisor(samples))
            speeds[title].append(sum(len(sequence.tokens) for sequence in sequences) / (time.perf_counter() - began))
    return speeds


if __name__ == "__main__":
    for work, one in {"xLAM rows": False, "one tool list": True}.items():
        with tempfile.TemporaryDirectory() as name:
            for title, speeds in climb(Path(name), one_tool_list=one).items():
                print(
                    f"{work:15} {title:26} {max(speeds):4.0f} tokens/s at best, {min(speeds):4.0f} at worst", flush=True
                )
