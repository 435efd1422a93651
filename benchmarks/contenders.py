"""One contender's run of a few steps, in a process of its own. It prints when each step ended, and its loss."""

import json
import os
import resource
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.order import Order
from slurmtune_trainer.job import Job
from slurmtune_trainer.stages import run_stage


def slurmtune(order, stepped):
    """The real training stage. On a GPU it compiles, as it would in a run of real length."""
    from slurmtune_trainer.planning import plan

    plan._HOURS_THAT_REPAY_COMPILING = 0
    seen = set()

    def hear(message):
        progress = message.get("report", {}).get("progress", {})
        if progress.get("totalSteps") and progress["step"] not in seen:
            seen.add(progress["step"])
            stepped(progress.get("loss"))

    run_stage(Job(order, hear))


def without_onednn(order, stepped):
    """With the same matrix products as TRL, which is what carries over to a GPU."""
    from slurmtune_trainer.planning import plan

    real = plan.savings_for
    plan.savings_for = lambda misfits, *rest, **more: real(misfits | {"oneDnn": "left out"}, *rest, **more)
    slurmtune(order, stepped)


def trl_defaults(order):
    return {"per_device_train_batch_size": 8}


def trl_tuned(order):
    """No recomputation, and as little padding as this machine's packages allow. TRL_SETTINGS adds JSON."""
    settings = {"gradient_checkpointing": False, "per_device_train_batch_size": 4 if order.cuda else 1}
    if order.cuda and find_spec("flash_attn"):
        settings |= {"padding_free": True, "max_length": None, "per_device_train_batch_size": 8}
    settings["use_liger_kernel"] = order.cuda and bool(find_spec("liger_kernel"))
    return settings | json.loads(os.getenv("TRL_SETTINGS", "{}"))


def trl(order, stepped, settings):
    """The same tokens in the same steps, from the same adapter. Within a step, rows of like length come together."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from slurmtune_trainer.adapters import add_adapter, lora_config
    from slurmtune_trainer.data.store import Tokens

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            stepped(None)

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                stepped(logs["loss"])

    prepared = Job(order, print).workspace.pinned()
    recipe, tokens = prepared.recipe, Tokens(Path(prepared.tokens_path))
    rows = [
        {"input_ids": row.tokens, "labels": [t if on else -100 for t, on in zip(row.tokens, row.trained, strict=True)]}
        for step in sequences_by_step(prepared)
        for row in sorted(step, key=lambda row: len(row.tokens))
    ]
    base = AutoModelForCausalLM.from_pretrained(
        prepared.start.model,
        dtype=torch.bfloat16 if order.cuda else torch.float32,
        device_map="cuda" if order.cuda else "cpu",
        attn_implementation="flash_attention_2" if settings.get("padding_free") else None,
    )
    same = {
        "output_dir": order.scratch,
        "max_steps": prepared.total_steps,
        "gradient_accumulation_steps": recipe.training.batch_size // settings["per_device_train_batch_size"],
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "max_length": recipe.data.max_length,
        "bf16": order.cuda,
        "use_cpu": not order.cuda,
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
    from slurmtune_trainer.data.store import Tokens
    from slurmtune_trainer.train.batches import rows_of_step

    tokens, training = Tokens(Path(prepared.tokens_path)), prepared.recipe.training
    steps = (rows_of_step(training, len(tokens.train_rows), step) for step in range(prepared.total_steps))
    return [[tokens.row(row).sequences[0] for row in tokens.train_rows[rows].tolist()] for rows in steps]


CONTENDERS = {
    "slurmtune": slurmtune,
    "without oneDNN": without_onednn,
    "TRL, tuned": lambda order, stepped: trl(order, stepped, trl_tuned(order)),
    "TRL, defaults": lambda order, stepped: trl(order, stepped, trl_defaults(order)),
}

if __name__ == "__main__":
    name, given, marks = sys.argv[1], Order.model_validate_json(sys.argv[2]), []
    CONTENDERS[name](given, lambda loss: marks.append((time.time(), loss)))
    import torch

    peak = (
        torch.cuda.max_memory_allocated() if given.cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    print(json.dumps({"marks": marks, "peak_bytes": peak}), flush=True)
    os._exit(0)  # as a job's task does
