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

PACKED = ["oneDnn", "packing", "sharedPrefix", "lastLayer"]
LADDER = {
    "the plain path": [],
    "oneDnn": PACKED[:1],
    "packing and sharedPrefix": PACKED[:3],
    "lastLayer": PACKED,
    "fusedLora": [*PACKED, "fusedLora"],
    "foldedLora in its place": [*PACKED, "foldedLora"],
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rows = workloads.xlam_rows(Path(name, "rows.jsonl"))
        stages = Stages(Path(name), workloads.SMOLLM2, rows, training={"batchSize": 6})
        stages.run("prepare")
        prepared, layout = stages.workspace.pinned(), Layout(False, CPU_MICRO_BATCH, 0)
        ranks, times = Ranks(Job(stages.order("train"), print), torch.device("cpu")), defaultdict(list)
        sequences = contenders.sequences_by_step(prepared)[0]
        with closing(Engine(trainable_model(prepared, layout, ranks, 2))) as engine:
            learner = Learner(Passes(engine, layout, ranks, lambda: None), NextToken(None), prepared.recipe, 1)
            for title, savings in [*LADDER.items()] * 2:
                engine.adopt(savings)
                began = time.perf_counter()
                learner.compute_gradients([Piece([sequence]) for sequence in sequences])
                times[title].append(time.perf_counter() - began)
        for title, seconds in times.items():
            speeds = [f"{sum(len(sequence.tokens) for sequence in sequences) / one:5.0f}" for one in seconds]
            print(f"{title:28} {' and '.join(speeds)} tokens/s")
