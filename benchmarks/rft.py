"""The task rft beside TRL's GRPOTrainer: SmolLM2-135M with LoRA, on the same xLAM prompts, with 8 samples of each.

Each contender has a process of its own, one thread and the same matrix library, and is timed in CPU seconds. The reward
is a hash of the answer, so that every group differs and slurmtune can skip none.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import contenders
import workloads
from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.stages.job import Job
from support.stages import Stages

PROMPTS, STEPS, SAMPLES, NEW_TOKENS = 2, 2, 8, 64
REWARD = "import zlib\ndef grade(sample, item):\n    return zlib.crc32(sample['output_text'].encode()) / 2**32\n"
# On CPUs, one row to a micro-batch has no padding, and the static cache is three times as fast as the default.
TRL_SETTINGS = {"TRL, tuned": {"per_device_train_batch_size": 1, "cache_implementation": "static"}}


def timed(function, seconds):
    def wrapper(*arguments, **options):
        began, result = time.process_time(), function(*arguments, **options)
        seconds.append(time.process_time() - began)
        return result

    return wrapper


def ours(job_spec, marks, sampling):
    from slurmtune_trainer.core.records import LossHistory, load
    from slurmtune_trainer.training.rollouts import Rollouts

    with mock.patch.object(Rollouts, "sample", timed(Rollouts.sample, sampling)):
        contenders.without_onednn(job_spec, lambda _: marks.append(time.process_time()))
    return sum(step.tokens for step in load(LossHistory, Job(job_spec, print).workspace.training_file).rollouts)


def trl(job_spec, marks, sampling, settings):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from slurmtune_trainer.data.sampler import rows_of_step
    from slurmtune_trainer.data.store import TokenizedData
    from slurmtune_trainer.modeling.lora import add_adapter, lora_config

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            marks.append(time.process_time())

        on_step_end = on_train_begin

    lengths = []

    def reward(completions, completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]

    prepared = Job(job_spec, print).workspace.load_prepared()
    recipe, tokens = prepared.recipe, TokenizedData(Path(prepared.tokens_path))
    places = [place for step in range(STEPS) for place in rows_of_step(recipe.training, len(tokens.train_rows), step)]
    rows = [{"prompt": tokens.row(row).question.prompt} for row in tokens.train_rows[places].tolist()]
    base = AutoModelForCausalLM.from_pretrained(prepared.start.model, dtype="float32")
    same = {"max_steps": STEPS, "num_generations": SAMPLES, "max_completion_length": NEW_TOKENS}
    same |= {"gradient_accumulation_steps": PROMPTS * SAMPLES // settings["per_device_train_batch_size"]}
    same |= {"learning_rate": recipe.learning_rate, "scale_rewards": "none", "shuffle_dataset": False}
    same |= {"gradient_checkpointing": False, "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}
    trainer = GRPOTrainer(
        add_adapter(base, lora_config(base, recipe.lora), recipe.training.seed),
        reward_funcs=reward,
        args=GRPOConfig(output_dir=job_spec.scratch, disable_tqdm=True, **same | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokens.tokenizer(False),
        callbacks=[Clock()],
    )
    trainer._generate_and_score_completions = timed(trainer._generate_and_score_completions, sampling)
    trainer.train()
    return sum(lengths)


def take_turn(name, job_spec):
    marks, sampling = [], []
    tokens = (
        trl(job_spec, marks, sampling, TRL_SETTINGS[name]) if name in TRL_SETTINGS else ours(job_spec, marks, sampling)
    )
    seconds = {"sampling": sum(sampling), "training": marks[-1] - marks[0] - sum(sampling)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps(seconds | {"tokens": tokens, "peak": peak}), flush=True)
    os._exit(0)


def main():
    turns = {}
    with tempfile.TemporaryDirectory() as folder:
        rewards = [{"name": "hash", "type": "python", "source": REWARD}]
        stages = Stages(
            Path(folder),
            {"source": workloads.SMOLLM2},
            workloads.xlam_rows(Path(folder, "rows.jsonl")),
            task="rft",
            rft={"rewards": rewards, "samples": SAMPLES, "maxNewTokens": NEW_TOKENS},
            data={"holdoutRows": 0},
            training={"maxSteps": STEPS, "batchSize": PROMPTS, "learningRate": 2e-5},
        )
        stages.run("prepare")
        print(f"{'':32} {'sampling s':>10} {'training s':>10} {'answer tokens':>13} {'peak GiB':>8}")
        for name in ("slurmtune", *TRL_SETTINGS):
            command = [sys.executable, __file__, name, stages.new_job("train").model_dump_json()]
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
            turn = turns[name] = json.loads(done.stdout.splitlines()[-1])
            print(
                f"{name:32} {turn['sampling']:10.1f} {turn['training']:10.1f} {turn['tokens']:13} {turn['peak']:8.2f}",
                flush=True,
            )
    own = turns.pop("slurmtune")
    best = {part: min(turn[part] for turn in turns.values()) for part in ("sampling", "training", "peak")}
    speed = (best["sampling"] + best["training"]) / (own["sampling"] + own["training"])
    memory = own["peak"] / best["peak"]
    print(f"Against TRL's best in each column: {speed:.2f} times the steps an hour, in {memory:.0%} of the memory.")


if __name__ == "__main__":
    take_turn(sys.argv[1], JobSpec.model_validate_json(sys.argv[2])) if sys.argv[1:] else main()
