"""Loaded into every training rank of a test through PYTHONPATH. Files in the run's FAULTS folder make it misbehave."""

import gc
import json
import os
import sys
import time
from pathlib import Path


def install(switches, rank):
    gc.set_threshold(100_000)  # as the task would, had this not imported torch before it
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def once(name):
        switch = switches / name
        return switch.exists() and not switch.unlink()

    def after_step(*_):
        (switches / f"pid-{rank}").write_text(str(os.getpid()))
        if once(f"crash-{rank}"):
            raise RuntimeError(f"planted fault, with {os.getenv('TOKEN')}")
        if once(f"hang-{rank}"):
            time.sleep(3600)
        if (switches / "slow").exists():
            time.sleep(0.5)

    def write_bytes(path, content):
        if path.name == "manifest.json" and (switches / "slow-save").exists():
            real_write_bytes(path, content[:100])
            (switches / "saving").touch()
            while (switches / "slow-save").exists():
                time.sleep(0.1)
        return real_write_bytes(path, content)

    register_optimizer_step_post_hook(after_step)
    real_write_bytes, Path.write_bytes = Path.write_bytes, write_bytes


is_rank = "SLURM_STEP_ID" in os.environ and "slurmtune_trainer.task" in sys.orig_argv
if is_rank and json.loads(os.environ["SLURMTUNE_ORDER"])["stage"] == "train":  # the others may not need torch
    install(Path(os.environ["FAULTS"]), os.environ["SLURM_PROCID"])
