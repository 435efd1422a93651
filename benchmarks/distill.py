"""Distilling SmolLM2-360M into 135M: slurmtune's training stage beside TRL's trainers, with the same matrix library.

Both get the same xLAM rows in the same steps, and the same adapter. Each runs in a process of its own, and only steps
are timed. On a CPU the measure is CPU seconds on one thread. On a GPU the first step is not counted.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import contenders
import workloads
from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.core.files import remove
from slurmtune_trainer.data.sampler import rows_of_step
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.stages.job import Job
from support.stages import Stages

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CUDA = torch.cuda.is_available()
TARGET, GOAL, WARM_UP_STEPS = 1.2, 1.5, int(CUDA)


def trl(job_spec, stepped, micro_batch):
    """With no gradient checkpointing, and the static cache. Within a step, rows of like length come together."""
    from transformers import AutoModelForCausalLM, TrainerCallback

    from slurmtune_trainer.modeling.lora import add_adapter, lora_config
    from support import trl_distillation

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            stepped(None)

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                stepped(logs["loss"])

    prepared = Job(job_spec, print).workspace.load_prepared()
    recipe, tokens = prepared.recipe, TokenizedData(Path(prepared.tokens_path))
    steps = (rows_of_step(recipe.training, len(tokens.train_rows), step) for step in range(prepared.total_steps))
    by_step = [list(map(tokens.row, tokens.train_rows[step].tolist())) for step in steps]
    rows = [row for step in by_step for row in sorted(step, key=lambda row: len(row.question.prompt))]
    options = {"dtype": torch.bfloat16 if CUDA else torch.float32, "device_map": "cuda" if CUDA else "cpu"}
    base, teacher = (
        AutoModelForCausalLM.from_pretrained(one.model, **options) for one in (prepared.start, prepared.teacher_weights)
    )
    models = add_adapter(base, lora_config(base, recipe.lora), recipe.training.seed), teacher, tokens.tokenizer(False)
    for model in models[:2]:  # slurmtune's check at start-up has run its models too
        model(input_ids=torch.ones(1, 16, dtype=torch.long, device=base.device))
    settings = {"output_dir": job_spec.scratch, "max_steps": prepared.total_steps, "bf16": CUDA, "use_cpu": not CUDA}
    settings |= {"per_device_train_batch_size": micro_batch, "learning_rate": recipe.learning_rate}
    settings["gradient_accumulation_steps"] = recipe.training.batch_size // micro_batch
    if recipe.distill.on_policy:
        settings |= {"max_completion_length": recipe.distill.max_new_tokens, "cache_implementation": "static"}
        trl_distillation.on_own_answers(*models, [row.question.prompt for row in rows], Clock(), **settings).train()
    else:
        trl_distillation.on_given_answers(*models, [row.sequences[0] for row in rows], Clock(), **settings).train()


def take_turn(name, job_spec):
    """In the contender's own process."""
    marks, clock = [], time.time if CUDA else time.process_time

    def stepped(loss):
        marks.append((clock(), loss))

    if name.startswith("TRL"):
        trl(job_spec, stepped, int(name.split()[-1]))
    else:
        with mock.patch("slurmtune_trainer.training.trainer.Trainer.checked_loss"):  # a run's last step alone has it
            contenders.CONTENDERS[name](job_spec, stepped)
    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        json.dumps({"seconds": marks[-1][0] - marks[WARM_UP_STEPS][0], "loss": marks[-1][1], "peak": peak}), flush=True
    )
    os._exit(0)


def compare(folder, rows, on_policy, arguments):
    training = {
        "maxSteps": arguments.steps + WARM_UP_STEPS,
        "batchSize": arguments.batch,
        "schedule": "constant",
        "warmup": 0,
    }
    distill = {"teacher": {"source": TEACHER}, "onPolicy": on_policy, "maxNewTokens": arguments.new_tokens}
    job = {"hardware": {"gpus": int(CUDA)}, "gpus": int(CUDA), "cpus_per_rank": None}
    recipe = {"task": "distill", "distill": distill, "training": training, "data": {"holdoutRows": 0}}
    stages = Stages(folder, workloads.SMOLLM2, rows, job, **recipe)
    stages.run("prepare", gpus=0)
    ours, found = "slurmtune" if CUDA else "without oneDNN", {}
    theirs = [f"TRL, micro-batch {size}" for size in arguments.micro_batches]
    print(f"\nonPolicy {on_policy}: {arguments.steps} steps of {arguments.batch} rows", flush=True)
    for name in (ours, *theirs):
        command = [sys.executable, __file__, "--turn", name, stages.new_job("train").model_dump_json()]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        remove(stages.workspace.adapter)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        turn = found[name] = json.loads(done.stdout.splitlines()[-1])
        print(
            f"{name:20} {turn['seconds']:7.1f} s {turn['peak'] / 2**30:6.2f} GiB  loss {turn['loss']:.4f}", flush=True
        )
    ratio = min(found[name]["seconds"] for name in theirs) / found[ours]["seconds"]
    memory = found[ours]["peak"] / min(found[name]["peak"] for name in theirs)
    verdict = "meets the goal" if ratio >= GOAL else "meets the target" if ratio >= TARGET else "misses the target"
    print(f"{ratio:.2f} times as fast as TRL's best, which {verdict}, in {memory:.0%} of its least memory.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5 if CUDA else 1, help="that are counted")
    parser.add_argument("--batch", type=int, default=32 if CUDA else 4)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 16] if CUDA else [1], help="of TRL")
    parser.add_argument("--answers", nargs="+", choices=["given", "own"], default=["given", "own"])
    parser.add_argument("--rows", type=Path, help="a data file, in place of XLAM")
    parser.add_argument("--turn", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turn:
        take_turn(arguments.turn[0], JobSpec.model_validate_json(arguments.turn[1]))
    with tempfile.TemporaryDirectory() as name:
        rows = arguments.rows.absolute() if arguments.rows else workloads.xlam_rows(Path(name, "rows.jsonl"))
        for answers in arguments.answers:
            compare(Path(name), rows, answers == "own", arguments)


if __name__ == "__main__":
    main()
