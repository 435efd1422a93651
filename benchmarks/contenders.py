"""One contender's run of a few steps, in a process of its own. It prints when each step ended, and its loss."""

import json
import os
import resource
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job


def slurmtune(job_spec, stepped):
    """The real training stage. On a GPU it compiles, as it would in a run of real length."""
    seen = set()

    def hear(message):
        progress = message.get("report", {}).get("progress", {})
        if progress.get("totalSteps") and progress["step"] not in seen:
            seen.add(progress["step"])
            stepped(progress.get("loss"))

    with mock.patch("slurmtune_trainer.planning.plan._COMPILING_SECONDS", 0):
        run_stage(Job(job_spec, hear))


def without_onednn(job_spec, stepped):
    """With the same matrix products as TRL, which is what carries over to a GPU."""
    from slurmtune_trainer.planning import plan

    real = plan.optimizations_for
    plan.optimizations_for = lambda unsupported, *rest, **more: real(
        unsupported | {"oneDnn": "left out"}, *rest, **more
    )
    slurmtune(job_spec, stepped)


def trl_defaults(job_spec):
    return {"per_device_train_batch_size": 8}


def trl_tuned(job_spec):
    """No recomputation, and as little padding as this machine's packages allow. TRL_SETTINGS adds JSON."""
    settings = {"gradient_checkpointing": False, "per_device_train_batch_size": 4 if job_spec.cuda else 1}
    if job_spec.cuda and find_spec("flash_attn"):
        settings |= {"padding_free": True, "max_length": None, "per_device_train_batch_size": 8}
    settings["use_liger_kernel"] = job_spec.cuda and bool(find_spec("liger_kernel"))
    return settings | json.loads(os.getenv("TRL_SETTINGS", "{}"))


def trl(job_spec, stepped, settings):
    """The same tokens in the same steps, from the same adapter. Within a step, rows of like length come together."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from slurmtune_trainer.data.store import TokenizedData
    from slurmtune_trainer.modeling.lora import add_adapter, lora_config

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            stepped(None)

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                stepped(logs["loss"])

    prepared = Job(job_spec, print).workspace.load_prepared()
    recipe, tokens = prepared.recipe, TokenizedData(Path(prepared.tokens_path))
    rows = [
        {"input_ids": row.tokens, "labels": [t if on else -100 for t, on in zip(row.tokens, row.trained, strict=True)]}
        for step in sequences_by_step(prepared)
        for row in sorted(step, key=lambda row: len(row.tokens))
    ]
    base = AutoModelForCausalLM.from_pretrained(
        prepared.start.model,
        dtype=torch.bfloat16 if job_spec.cuda else torch.float32,
        device_map="cuda" if job_spec.cuda else "cpu",
        attn_implementation="flash_attention_2" if settings.get("padding_free") else None,
    )
    same = {
        "output_dir": job_spec.scratch,
        "max_steps": prepared.total_steps,
        "gradient_accumulation_steps": recipe.training.batch_size // settings["per_device_train_batch_size"],
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "max_length": recipe.data.max_length,
        "bf16": job_spec.cuda,
        "use_cpu": not job_spec.cuda,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    SFTTrainer(
        add_adapter(base, lora_config(base, recipe.lora), recipe.training.seed),
        args=SFTConfig(**same | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokens.tokenizer(False),
        callbacks=[Clock()],
    ).train()


def sequences_by_step(prepared):
    from slurmtune_trainer.data.sampler import rows_of_step
    from slurmtune_trainer.data.store import TokenizedData

    tokens, training = TokenizedData(Path(prepared.tokens_path)), prepared.recipe.training
    steps = (rows_of_step(training, len(tokens.train_rows), step) for step in range(prepared.total_steps))
    return [[tokens.row(row).sequences[0] for row in tokens.train_rows[rows].tolist()] for rows in steps]


CONTENDERS = {
    "slurmtune": slurmtune,
    "without oneDNN": without_onednn,
    "TRL, tuned": lambda job_spec, stepped: trl(job_spec, stepped, trl_tuned(job_spec)),
    "TRL, defaults": lambda job_spec, stepped: trl(job_spec, stepped, trl_defaults(job_spec)),
}

if __name__ == "__main__":
    name, given, marks = sys.argv[1], JobSpec.model_validate_json(sys.argv[2]), []
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # as in a job, and for every contender alike
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    CONTENDERS[name](given, lambda loss: marks.append((time.time(), loss)))
    import torch

    peak = (
        torch.cuda.max_memory_allocated() if given.cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    print(json.dumps({"marks": marks, "peak_bytes": peak}), flush=True)
    os._exit(0)  # as a job's task does
