"""The two jobs of `slurmtune doctor`. They take the place of prepare and train, and start just as those do.

Each job's checks share one report of 1,024 bytes, so their texts are short.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from slurmtune_api.checks import failed, level_of, ok, warning
from slurmtune_api.report import Report
from slurmtune_api.results import Check
from slurmtune_api.units import format_size
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import remove, write_text
from slurmtune_trainer.launcher import privileges
from slurmtune_trainer.launcher.environment import CACHES
from slurmtune_trainer.modeling.driver import find_gpu
from slurmtune_trainer.stages.job import Job

_FINGERPRINT = "0" * 16
_MARKER_FILE = "checkup"
_ALL_REDUCE_ELEMENTS = {"cuda": 2**26, "cpu": 2**18}
_SLOW_GB_PER_SECOND = 3  # a quarter of one link of 100 Gbit/s
_OTHER_CACHES = ("HF_XET_CACHE", "HF_MODULES_CACHE", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "WANDB_CACHE_DIR", "TMPDIR")


def before_gpus(job: Job) -> None:
    for folder in _folders(job):
        write_text(folder / _MARKER_FILE, "")
    free = min((stats := os.statvfs(folder)).f_bavail * stats.f_frsize for folder in _folders(job))
    checks = {
        "storage": ok(f"writable, with {format_size(free)} free"),
        "caches": check_caches(),
        "sudo": check_sudo(),
        "runtime": check_runtime(needs_venv=not job.spec.runtime.vllm_python),
        "hub": ok("not tried: the profile is offline")
        if job.spec.offline
        else _check_hub(str(job.spec.recipe.model.source)),
    }
    job.reporter.report(Report(checks=checks, fingerprint=_FINGERPRINT, next="train"))


def on_gpus(job: Job) -> None:
    with _nccl_log() as nccl_log:
        import torch

        from slurmtune_trainer.modeling.device import choose_device
        from slurmtune_trainer.training.distributed import ProcessGroup

        device, node = choose_device(job.spec, job.rank_info), os.environ["SLURMD_NODENAME"]
        (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item()  # loads cuBLAS
        gpus = "none: jobs compute on CPUs"
        if job.spec.cuda:
            driver = gpu.driver if (gpu := find_gpu()) else "unknown"
            gpus = f"{torch.cuda.get_device_name(device)}, driver {driver}, CUDA {torch.version.cuda}"
        checks = {"gpus": ok(gpus), "compiler": check_compiler(node)}
        job.reporter.report(Report(checks=checks))

        group = ProcessGroup(job.rank_info, device, job.reporter, job.spec.hang_timeout_seconds)
        tensor = torch.ones(_ALL_REDUCE_ELEMENTS[device.type], device=device)
        group.all_reduce(tensor)
        began = time.monotonic()
        group.all_reduce(tensor)
        speed = tensor.nbytes / (time.monotonic() - began) / 1e9
        nodes, bandwidth = job.rank_info.nodes, f", {speed:.1f} GB/s" if group.world_size > 1 else ""
        summary = f"{group.world_size} ranks on {nodes} nodes{bandwidth}"
        is_right = bool((tensor == group.world_size**2).all())
        checks["all-reduce"] = ok(summary) if is_right else failed("The sum is wrong. Tell the admin.")
        checks["network"] = check_network(nccl_log.read_text(errors="replace"), speed, nodes, job.spec.cuda)
    if unseen := [folder for folder in _folders(job) if not (folder / _MARKER_FILE).exists()]:
        checks["storage"] = failed(f"{node} does not share {unseen[0]}. Mount it on all nodes.")
    for of_rank in group.all_gather(checks):
        checks |= {name: check for name, check in of_rank.items() if level_of(check) != "ok"}
    if group.is_main:
        for folder in _folders(job):
            remove(folder / _MARKER_FILE)
    job.reporter.report(Report(checks=checks, fingerprint=_FINGERPRINT, next="done"))


def check_caches() -> Check:
    for name in filter(os.getenv, (*CACHES, *_OTHER_CACHES)):
        try:
            (folder := Path(os.path.expandvars(os.environ[name])).expanduser()).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            # With no downloads, a site may well keep its models where jobs can only read them.
            level = warning if name.startswith("HF_") and os.getenv("HF_HUB_OFFLINE", "0") != "0" else failed
            return level(f"Cannot write to {name}, {os.environ[name]}: {error.strerror}. Unset it, or fix the folder.")
    return ok("writable")


def check_sudo() -> Check:
    user = os.getenv("USER", "the user")
    if access := os.getenv(privileges.VARIABLE):
        return warning(f"{user} {access}, so whoever may create a run here can be root on the cluster. Revoke that.")
    return ok(f"{user} is unprivileged")


def check_runtime(*, needs_venv: bool) -> Check:
    found = f"Python {'.'.join(map(str, sys.version_info[:3]))}, torch {version('torch')}"
    if needs_venv and not find_spec("ensurepip"):
        return warning(f"{found}. It cannot make a venv, which endpoints need for vLLM. Install python3-venv.")
    return ok(found)


def check_compiler(node: str) -> Check:
    """Builds a module for this Python, as Triton does for its kernels."""
    effect = "so torch.compile is off, and vLLM fails"
    if not (compiler := shutil.which(os.getenv("CC") or shutil.which("gcc") or "clang")):
        return warning(f"{node} has no C compiler, {effect}. Install gcc, or set CC.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n", encoding="utf-8")
        command = [compiler, "probe.c", "-shared", "-fPIC", f"-I{sysconfig.get_path('include', 'posix_prefix')}"]
        if subprocess.run(command, cwd=folder).returncode:  # its errors go to the log
            return warning(f"{node} cannot compile with Python.h, {effect}. Install python3-dev.")
    return ok(f"{Path(compiler).name}, with Python.h")


def check_network(nccl_log: str, gb_per_second: float, nodes: int, uses_nccl: bool) -> Check:
    if nodes == 1 or not uses_nccl:
        return ok("not tried: the job has one node" if nodes == 1 else "gloo over TCP: jobs compute on CPUs")
    advice = "Name the site's NCCL setup in the profile's sourceFiles or env."
    if not (found := re.search(r"NCCL INFO Using network (.+)", nccl_log)):
        return warning("NCCL did not say which network it took. Set NCCL_DEBUG=INFO in a run's env, and read its log.")
    if (transport := found[1].strip()) == "Socket":
        return warning(f"NCCL uses TCP sockets, not RDMA, which slows training on several nodes. {advice}")
    if gb_per_second < _SLOW_GB_PER_SECOND:
        return warning(f"NCCL uses {transport}, at only {gb_per_second:.1f} GB/s. {advice}")
    return ok(f"NCCL uses {transport}")


@contextmanager
def _nccl_log() -> Iterator[Path]:
    """NCCL names its transport only in its debug output, which ends up in the job's log too."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as file:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,ENV", NCCL_DEBUG_FILE=file.name)
        try:
            yield Path(file.name)
        finally:
            print(file.read(), end="", flush=True)


def _folders(job: Job) -> set[Path]:
    return {Path(folder) for folder in (job.spec.directory, job.spec.scratch, job.spec.cache)}


def _check_hub(model: str) -> Check:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    from slurmtune_trainer.hub.client import hub_errors

    try:
        with hub_errors("Model", model):
            get_hf_file_metadata(hf_hub_url(model, "config.json"))  # no cache can answer this
    except StageError as error:
        return failed(f"{error} A proxy or HF_ENDPOINT goes in the profile's env.")
    return ok(f"{model} can be read")
