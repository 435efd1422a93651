"""The command that starts a stage's tasks, in each kind of runtime."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher import apptainer
from slurmtune_trainer.launcher.allocation import post_comment
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import CACHES
from slurmtune_trainer.launcher.venvs import environments_for, is_intact

_TASK = ["-m", "slurmtune_trainer.task"]
_FILE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "PIP_CERT",
    "HF_TOKEN_PATH",
)
_PATH_FIELDS = ("source", "adapter", "tokenizer", "chatTemplate")


def command(spec: Message, environment: dict[str, str]) -> list[str]:
    """Adds to `environment` what the runtime needs."""
    runtime, prepares = spec.get("runtime", {}), spec["stage"] == "prepare"
    if image := runtime.get("image"):
        if apptainer.runs(image):
            return [
                *_srun(spec),
                *in_apptainer(spec, environment, _post_activity if prepares else None),
                "python3",
                *_TASK,
            ]
        return [*_srun(spec), *_pyxis(spec, environment), "python3", *_TASK]
    python = sys.executable
    if runtime.get("managed"):
        if prepares:
            return [python, "-m", "slurmtune_trainer.launcher.venvs"]
        links = list(environments_for(spec))
        # File sizes are not checked, since the GPUs sit idle meanwhile.
        if not all(is_intact(link, check_sizes=False) for link in links):
            raise StageError(Exit.FILES_MISSING, "Files of the environment that prepare built have gone.")
        python = str(links[-1] / "bin/python")
    return [python, *_TASK] if prepares else [*_srun(spec), python, *_TASK]


def _srun(spec: Message) -> list[str]:
    # Without --gpu-bind=none, some releases show a task only its own GPU, and NCCL needs to see the node's others.
    shape = [f"--ntasks={spec['ranks']}", f"--cpus-per-task={spec['cpusPerRank']}", "--gpu-bind=none"]
    # Without --wait=0, a site's WaitTime would end the first rank while it writes the result alone.
    return ["srun", *shape, "--kill-on-bad-exit=1", "--wait=0", "--export=ALL"]


def in_apptainer(spec: Message, environment: dict[str, str], on_unpacking: Callable[[str], None] | None) -> list[str]:
    root = apptainer.unpacked(spec, environment, on_unpacking)
    environment |= apptainer.variables(
        {name: environment[name] for name in _overriding(spec, environment) if name in environment}
    )
    with_gpus = bool(spec["gpus"]) and not spec["hardware"].get("emulated")
    named = {environment.get(name, "") for name in _FILE_VARIABLES}
    files = sorted(file for file in named if re.fullmatch("/[^,:]+", file) and os.access(file, os.R_OK))
    return apptainer.command(root, _mounts(spec) + files, environment["HOME"], with_gpus=with_gpus)


def _post_activity(activity: str) -> None:
    post_comment({"progress": {"activity": activity}})


def _pyxis(spec: Message, environment: dict[str, str]) -> list[str]:
    return [
        f"--container-image={spec['runtime']['image']}",
        f"--container-mounts={','.join(f'{mount}:{mount}' for mount in _mounts(spec))}",
        f"--container-env={','.join(_overriding(spec, environment))}",
        "--no-container-entrypoint",
        "--no-container-remap-root",
    ]


def _mounts(spec: Message) -> list[str]:
    own = [Path(spec[name]) for name in ("directory", "scratch", "cache")]
    for folder in own:
        folder.mkdir(parents=True, exist_ok=True)
    named = [
        *spec["runtime"].get("mounts", []),
        *_paths([spec["recipe"], spec["evaluation"]]),
        spec.get("parent"),
        spec.get("teacher"),
        *spec.get("serving", {}).get("runs", {}).values(),
        spec.get("nodeLocal"),
        os.getenv("HF_HOME"),
    ]
    folders = {*own, *(_nearest_folder(Path(path)) for path in named if path)} - {Path("/")}
    mounts = sorted(str(folder) for folder in folders if not folders & set(folder.parents))
    if odd := next((mount for mount in mounts if set(mount) & set(",:")), None):
        raise StageError(Exit.WRONG_INPUT, f"A container cannot mount {odd}, for its comma or colon. Rename it.")
    return mounts


def _overriding(spec: Message, environment: dict[str, str]) -> list[str]:
    """An image's own variables override the job's, unless they are named. Its PATH has to stay."""
    # Only variables that are set are named: enroot would set the others to empty.
    ours = {"PYTHONPATH", "NVIDIA_VISIBLE_DEVICES", *CACHES} & environment.keys()
    return sorted({*ours, *spec.get("variables", [])} - {"PATH", "LD_LIBRARY_PATH"})


def _paths(part: object, field: str = "") -> Iterator[str]:
    """Of models, data sets, graders and benchmarks. A grader's source may be its code, which starts with no slash."""
    if isinstance(part, dict):
        yield from (path for name, value in part.items() for path in _paths(value, name))
    elif isinstance(part, list):
        yield from (path for item in part for path in _paths(item))
    elif field in _PATH_FIELDS and isinstance(part, str) and part.startswith("/") and part != os.devnull:
        yield part


def _nearest_folder(path: Path) -> Path:
    """The nearest folder that exists. A missing mount is an error, and the trainer's error is clearer."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))  # noqa: PTH112 (never raises)
