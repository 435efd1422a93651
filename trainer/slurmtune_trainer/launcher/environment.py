"""The environment variables of a stage's tasks. A job has only what its profile and its run give it."""

import os
import pwd
from pathlib import Path

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import offline_variables
from slurmtune_trainer.launcher.channel import Message

# Each variable's folder in storage.cache. torch, pip, uv, vLLM and enroot follow XDG's.
CACHES = {
    "XDG_CACHE_HOME": "xdg/cache",
    "XDG_DATA_HOME": "xdg/data",
    "XDG_STATE_HOME": "xdg/state",
    "HF_HOME": "huggingface",  # also for hf_xet, and for a model's own code
    "HF_HUB_CACHE": "hub",
    "HF_DATASETS_CACHE": "datasets",
    "TORCHINDUCTOR_CACHE_DIR": "kernels",
    "TRITON_HOME": "triton",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "MPLCONFIGDIR": "matplotlib",
}
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin make jobs that share cores many times slower
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # or rank 0 polls the rendezvous store, whose host may have finished
}


def task_environment(spec: Message) -> dict[str, str]:
    try:
        account = pwd.getpwuid(os.getuid())
        user, home = account.pw_name, account.pw_dir
    except KeyError:  # an LDAP or NIS user whom this node cannot look up
        user, home = os.getenv("SLURM_JOB_USER", ""), ""
    # A read-only home is kept, for its pip.conf and its credentials.
    if not os.access(home := os.getenv("HOME", home), os.R_OK | os.X_OK):
        Path(home := f"{spec['cache']}/home").mkdir(parents=True, exist_ok=True)
    forced = {"HOME": home}
    if not spec["gpus"] or spec["hardware"].get("emulated"):
        forced["NVIDIA_VISIBLE_DEVICES"] = "void"  # with an image's "all", enroot fails on a node with no driver
    offline = offline_variables(spec["cache"]) if spec.get("offline") else {}
    return rank_defaults(spec) | offline | {"USER": user} | _caches(spec["cache"], home) | dict(os.environ) | forced


def rank_defaults(spec: Message) -> dict[str, str]:
    return _DEFAULTS | _allocator(spec)


def _allocator(spec: Message) -> dict[str, str]:
    """Micro-batches of every size would fragment fixed segments, and leave NCCL no memory. vLLM plans its own."""
    is_left = spec.get("stage") == "serve" or "PYTORCH_ALLOC_CONF" in os.environ  # which the name below would override
    return {} if is_left else {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def _caches(cache: str, home: str) -> dict[str, str]:
    caches = {name: f"{cache}/{folder}" for name, folder in CACHES.items()}
    if "HF_HOME" in os.environ:
        return {name: folder for name, folder in caches.items() if not name.startswith("HF_")}
    login = f"{os.getenv('XDG_CACHE_HOME', f'{home}/.cache')}/huggingface/token"  # where `hf auth login` puts it
    return caches | ({"HF_TOKEN_PATH": login} if os.access(login, os.R_OK) else {})


def check_source_files(spec: Message) -> None:
    """job.sh skips a file that it cannot read. Only a job with no GPU may do without, as its node may lack them."""
    for file in filter(None, os.getenv("SLURMTUNE_SOURCE_FILES", "").split(":")):
        if spec["gpus"] and not (os.access(file, os.R_OK) and Path(file).is_file()):
            message = f"{os.environ['SLURMD_NODENAME']} cannot read the file {file}. Correct the profile's sourceFiles."
            raise InputError("SourceFileNotFound", message)
