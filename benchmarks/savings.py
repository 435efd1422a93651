"""What each saving gives on a CPU: the same step again and again, each time with one more of them."""

import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import torch

import contenders
import workloads
from slurmtune_trainer.fast.engine import Engine
from slurmtune_trainer.job import Job
from slurmtune_trainer.planning.memory import CPU_MICRO_BATCH, Layout
from slurmtune_trainer.train.fitting import trainable_model
from slurmtune_trainer.train.learner import Learner
from slurmtune_trainer.train.objectives import NextToken, Piece
from slurmtune_trainer.train.passes import Passes
from slurmtune_trainer.train.ranks import Ranks
from support.stages import Stages

ROUNDS = 4
PACKED = ["oneDnn", "packing", "sharedPrefix", "lastLayer"]
LADDER = {
    "the plain path": [],
    "oneDnn": PACKED[:1],
    "packing and sharedPrefix": PACKED[:3],
    "lastLayer": PACKED,
    "fusedLora": [*PACKED, "fusedLora"],
    "foldedLora in its place": [*PACKED, "foldedLora"],
}


def climb(folder, *, one_tool_list):
    """Tokens a second on each rung, in each round."""
    rows = workloads.xlam_rows(folder / "rows.jsonl", one_tool_list=one_tool_list)
    stages = Stages(folder, workloads.SMOLLM2, rows, training={"batchSize": 4})
    stages.run("prepare")
    prepared, layout = stages.workspace.pinned(), Layout(False, CPU_MICRO_BATCH, 0)
    ranks, speeds = Ranks(Job(stages.order("train"), print), torch.device("cpu")), defaultdict(list)
    sequences = contenders.sequences_by_step(prepared)[0]
    with closing(Engine(trainable_model(prepared, layout, ranks, 2))) as engine:
        learner = Learner(Passes(engine, layout, ranks, lambda: None), NextToken(None), prepared.recipe, 1)
        for title, savings in [*LADDER.items()] * ROUNDS:
            engine.adopt(savings)
            began = time.perf_counter()
            learner.compute_gradients([Piece([sequence]) for sequence in sequences])
            speeds[title].append(sum(len(sequence.tokens) for sequence in sequences) / (time.perf_counter() - began))
    return speeds


if __name__ == "__main__":
    for work, one in {"xLAM rows": False, "one tool list": True}.items():
        with tempfile.TemporaryDirectory() as name:
            for title, speeds in climb(Path(name), one_tool_list=one).items():
                print(
                    f"{work:15} {title:26} {max(speeds):4.0f} tokens/s at best, {min(speeds):4.0f} at worst", flush=True
                )
