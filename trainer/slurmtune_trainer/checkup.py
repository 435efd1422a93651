"""The two jobs of `slurmtune doctor`. They take the place of prepare and train, and start just as those do."""

import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

from slurmtune_api.report import Report
from slurmtune_api.results import Check
from slurmtune_api.units import format_size
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import remove, write_text
from slurmtune_trainer.job import Job

_FINGERPRINT = "0" * 16
_MARK = "checkup"
_REDUCED_NUMBERS = {"cuda": 2**26, "cpu": 2**18}


def before_gpus(job: Job) -> None:
    for folder in _folders(job):
        write_text(folder / _MARK, "")
    free = min((stats := os.statvfs(folder)).f_bavail * stats.f_frsize for folder in _folders(job))
    python = ".".join(map(str, sys.version_info[:3]))
    checks = {
        "storage": Check(passed=True, detail=f"writable, with {format_size(free)} free"),
        "runtime": Check(passed=True, detail=f"Python {python}, torch {version('torch')}"),
        "hub": _hub(str(job.order.recipe.model.source)),
    }
    job.report(Report(checks=checks, fingerprint=_FINGERPRINT, next="train"))


def on_gpus(job: Job) -> None:
    import torch

    from slurmtune_trainer.models import choose_device
    from slurmtune_trainer.train.ranks import Ranks

    device = choose_device(job)
    name = torch.cuda.get_device_name(device) if job.order.cuda else "none: jobs compute on CPUs"
    (
        torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
    ).sum().item()  # fails if the build lacks this GPU
    checks = {"gpus": Check(passed=True, detail=name)}
    job.report(Report(checks=checks))

    ranks = Ranks(job, device)
    unseen = [str(folder) for folder in _folders(job) if not (folder / _MARK).exists()]
    for node, folders in ranks.gathered((os.environ["SLURMD_NODENAME"], unseen)):
        if folders:
            checks["storage"] = Check(
                passed=False, detail=f"{node} does not share {folders[0]}. Mount it on all nodes."
            )
    numbers = torch.ones(_REDUCED_NUMBERS[device.type], device=device)
    ranks.sum_in_place(numbers)
    began = time.monotonic()
    ranks.sum_in_place(numbers)
    speed = f", {numbers.nbytes / (time.monotonic() - began) / 1e9:.1f} GB/s" if ranks.count > 1 else ""
    is_right = bool((numbers == ranks.count**2).all())
    detail = (
        f"{ranks.count} ranks on {job.seat.nodes} nodes{speed}" if is_right else "The sum is wrong. Tell the admin."
    )
    checks["all-reduce"] = Check(passed=is_right, detail=detail)
    if ranks.is_first:
        for folder in _folders(job):
            remove(folder / _MARK)
    job.report(Report(checks=checks, fingerprint=_FINGERPRINT, next="done"))


def _folders(job: Job) -> set[Path]:
    return {Path(folder) for folder in (job.order.directory, job.order.scratch, job.order.cache)}


def _hub(model: str) -> Check:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    from slurmtune_trainer.hub import hub_errors

    try:
        with hub_errors("Model", model):
            get_hf_file_metadata(hf_hub_url(model, "config.json"))  # no cache can answer this
    except StageError as error:
        return Check(passed=False, detail=f"{error} A proxy or HF_ENDPOINT goes in the profile's env.")
    return Check(passed=True, detail=f"{model} can be read")
