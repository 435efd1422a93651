"""slurmtune's training stage beside TRL's SFTTrainer: LoRA of rank 16, with the same rows, precision and batch.

Contenders take turns, each in a new process. Every round has other rows, and its first step is not counted.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from timeit import repeat
from typing import NamedTuple

import torch

import contenders
import workloads
from slurmtune_trainer.core.files import remove
from slurmtune_trainer.engine import onednn
from slurmtune_trainer.planning.plan import teraflops_of
from support.stages import Stages

CUDA = torch.cuda.is_available()
BATCH, STEPS = (32, 5) if CUDA else (8, 2)
TARGETS = {"MFU": (0.48, 0.55), "ratio to tuned TRL": (1.3, 1.5)}  # each with its goal, for an 8B model on an H100


class Turn(NamedTuple):
    tokens: list[int]
    seconds: list[float]
    last_loss: float
    peak_bytes: int
    before_seconds: float
    after_seconds: float


def speed_of(turns):
    return sum(sum(turn.tokens) for turn in turns) / sum(sum(turn.seconds) for turn in turns)


def take_turn(name, stages, tokens, seconds):
    """None if it takes longer than that."""
    command = [sys.executable, contenders.__file__, name, stages.new_job("train").model_dump_json()]
    started = time.time()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=min(seconds, 10**6))
    except subprocess.TimeoutExpired:
        return None
    finally:
        ended = time.time()
        remove(stages.workspace.adapter)  # or the next would find its work done
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
    said = json.loads(done.stdout.splitlines()[-1])
    times, losses = zip(*said["marks"], strict=True)
    seconds = [after - before for before, after in pairwise(times[1:])]
    return Turn(tokens[1:], seconds, losses[-1], said["peak_bytes"], times[0] - started, ended - times[-1])


def compare(work, folder, rounds, deadline):
    """The turns that matter most come first, and none runs past the deadline. TRL's defaults get one round."""
    turns, peak = defaultdict(list), peak_flops()
    hardware = {"gpus": 0}
    if CUDA:
        gpu = torch.cuda.get_device_properties(0)
        hardware = {"gpus": 1, "type": gpu.name, "memoryBytes": gpu.total_memory}
    for seed in range(rounds):
        training = {"maxSteps": STEPS, "batchSize": BATCH, "learningRate": 2e-4, "schedule": "constant", "warmup": 0}
        job_spec = {"hardware": hardware, "gpus": int(CUDA), "cpus_per_rank": None}
        stages = Stages(
            folder, work.model, work.rows, job_spec, training=training | {"seed": seed}, data={"holdoutRows": 0}
        )
        stages.run("prepare", gpus=0)
        prepared = stages.workspace.load_prepared()
        tokens = [sum(len(row.tokens) for row in step) for step in contenders.sequences_by_step(prepared)]
        names = ["slurmtune", *([] if CUDA else ["without oneDNN"]), "TRL, tuned", *([] if seed else ["TRL, defaults"])]
        for name in reversed(names) if seed % 2 else names:
            if time.time() < deadline and (turn := take_turn(name, stages, tokens, deadline - time.time())):
                turns[name].append(turn)
                mfu = 4 * prepared.shape.active * speed_of([turn]) / peak
                print(f"Round {seed + 1}, {name}: {speed_of([turn]):,.0f} tokens/s, {mfu:.0%} MFU", flush=True)
        if time.time() >= deadline:
            break
    if not turns.keys() >= {"slurmtune", "TRL, tuned"}:
        sys.exit(f"{work.name} has no comparison, since time ran out in the first round. Raise --seconds.")
    show(work, turns, prepared.shape.active, peak)
    print(f"Tuned TRL is {contenders.trl_tuned(stages.job_spec('train'))}", flush=True)


def ratio(ours, theirs):
    """Of speeds over the same steps, with the least and the most of any one step."""
    pairs = [pair for a, b in zip(ours, theirs, strict=False) for pair in zip(a.seconds, b.seconds, strict=True)]
    each = [slow / fast for fast, slow in pairs]
    return f"{sum(slow for _, slow in pairs) / sum(fast for fast, _ in pairs):.2f} ({min(each):.2f} to {max(each):.2f})"


def show(work, turns, parameters, peak):
    ours = turns["slurmtune"]
    print(f"\n{work.name}: {len(ours)} rounds, {sum(sum(turn.tokens) for turn in ours):,} tokens counted")
    print(f"{'':14} {'tokens/s':>9} {'peak GiB':>9} {'MFU':>5} {'loss':>8}  against tuned TRL")
    for name, own in turns.items():
        speed = speed_of(own)
        memory, mfu = max(turn.peak_bytes for turn in own) / 2**30, 4 * parameters * speed / peak
        against = ratio(own, turns["TRL, tuned"])
        print(f"{name:14} {speed:9.0f} {memory:9.1f} {mfu:5.0%} {own[0].last_loss:8.4f}  {against}")
    before, after = (
        statistics.median(getattr(turn, f"{side}_seconds") for turn in ours) for side in ("before", "after")
    )
    print(f"slurmtune takes {before:.1f} s to its first step and {after:.1f} s after its last.", end=" ")
    print(f"MFU is of {peak / 1e9:,.0f} GFLOP/s.", flush=True)
    rounds = min(len(ours), len(turns["TRL, tuned"]))
    reached = 4 * parameters * speed_of(ours) / peak, speed_of(ours[:rounds]) / speed_of(turns["TRL, tuned"][:rounds])
    for value, (name, (target, goal)) in zip(reached, TARGETS.items(), strict=True):
        verdict = "meets the goal" if value >= goal else "meets the target" if value >= target else "misses the target"
        if not (CUDA and "8B" in work.name):
            verdict = "is not judged, as those are for an 8B model on a GPU"
        print(f"The {name} of {value:.3f}, with a target of {target} and a goal of {goal}, {verdict}.", flush=True)


def peak_flops():
    """A GPU's from its data sheet. A CPU's is that of its best large product."""
    if CUDA:
        return teraflops_of(torch.cuda.get_device_name()) * 1e12
    square = torch.randn(2048, 2048)
    ways = [torch.nn.functional.linear, onednn.linear]
    return 2 * 2048**3 / min(min(repeat(partial(way, square, square, None), number=1)) for way in ways)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=workloads.SHAPES, help="random models, in place of SmolLM2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for each model, its making included")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for shape in arguments.shapes or []:
            deadline = time.time() + arguments.seconds
            model, rows = workloads.random_model(folder / shape, shape), workloads.generated_rows(folder / "rows.jsonl")
            compare(workloads.Work(f"{shape}, generated rows", model, rows), folder, arguments.rounds, deadline)
            remove(folder / shape)
        for title, one in {} if arguments.shapes else {"xLAM rows": False, "one tool list": True}.items():
            rows = workloads.xlam_rows(folder / f"{one}.jsonl", one_tool_list=one)
            work = workloads.Work(f"SmolLM2-135M, {title}", workloads.SMOLLM2, rows)
            compare(work, folder, arguments.rounds, time.time() + arguments.seconds)


if __name__ == "__main__":
    main()
