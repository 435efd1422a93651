"""The command that starts a stage's tasks, in each kind of runtime."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import CACHES
from slurmtune_trainer.launcher.venvs import environments_for, is_intact

_TASK = ["-m", "slurmtune_trainer.task"]


def command(spec: Message, environment: dict[str, str]) -> list[str]:
    runtime, prepares = spec.get("runtime", {}), spec["stage"] == "prepare"
    if runtime.get("image"):
        return [*_srun(spec), *_pyxis(spec, runtime, environment), "python3", *_TASK]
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


def _pyxis(spec: Message, runtime: Message, environment: dict[str, str]) -> list[str]:
    own = [Path(spec[name]) for name in ("directory", "scratch", "cache")]
    for folder in own:
        folder.mkdir(parents=True, exist_ok=True)
    named = [
        *runtime.get("mounts", []),
        *_paths(spec),
        spec.get("parent"),
        *spec.get("serving", {}).get("runs", {}).values(),
        spec.get("nodeLocal"),
        os.getenv("HF_HOME"),
    ]
    folders = {*own, *(_nearest_folder(Path(path)) for path in named if path)} - {Path("/")}
    mounts = sorted(str(folder) for folder in folders if not folders & set(folder.parents))
    if odd := next((mount for mount in mounts if set(mount) & set(",:")), None):
        raise StageError(Exit.WRONG_INPUT, f"pyxis cannot mount {odd}, for its comma or colon. Rename it.")
    # An image's own variables override the job's, unless --container-env names them. Its PATH has to stay.
    # Only variables that are set are named: enroot would set the others to empty.
    ours = {"PYTHONPATH", "NVIDIA_VISIBLE_DEVICES", *CACHES} & environment.keys()
    variables = sorted({*ours, *spec.get("variables", [])} - {"PATH", "LD_LIBRARY_PATH"})
    return [
        f"--container-image={runtime['image']}",
        f"--container-mounts={','.join(f'{mount}:{mount}' for mount in mounts)}",
        f"--container-env={','.join(variables)}",
        "--no-container-entrypoint",
        "--no-container-remap-root",
    ]


def _paths(spec: Message) -> Iterator[str]:
    recipe, evaluation = spec["recipe"], spec["evaluation"]
    scored_with = [part for name in ("datasets", "graders", "benchmarks") for part in evaluation.get(name, [])]
    # A grader's source may be its code, which starts with no slash.
    sources = [part.get("source") or "" for part in recipe["datasets"] + scored_with]
    sources += [recipe["model"].get(name, "") for name in ("source", "adapter", "tokenizer", "chatTemplate")]
    return (source for source in sources if source.startswith("/") and source != os.devnull)


def _nearest_folder(path: Path) -> Path:
    """The nearest folder that exists. pyxis fails on a missing mount, and the trainer's error is clearer."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))  # noqa: PTH112 (never raises)
