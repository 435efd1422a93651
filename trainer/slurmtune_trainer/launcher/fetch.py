"""The entry point of `slurmtune fetch`. It makes the runtime as a job's launcher would, and downloads inside it."""

import json
import os
import sys
from collections.abc import Callable

from slurmtune_trainer.core.errors import as_stage_error
from slurmtune_trainer.core.redact import redacted, secrets_of
from slurmtune_trainer.launcher import apptainer, runtimes, venvs
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.environment import task_environment

_INSIDE = ["-m", "slurmtune_trainer.stages.fetch"]


def say(activity: str) -> None:
    print(f"{activity[:1].upper()}{activity[1:]}", flush=True)


def _enter_runtime(spec: Message) -> None:
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"):  # a profile sets them for its jobs
        os.environ.pop(name, None)
    runtime, environment, python = spec["runtime"], task_environment(spec), [sys.executable]
    os.environ.update(environment)  # for pip and Apptainer
    if runtime.get("managed"):
        for link, fill in venvs.environments_for(spec).items():
            venvs.ensure(link, fill)
            python = [str(link / "bin/python")]
    elif (image := runtime.get("image")) and apptainer.runs(image):
        python = [*runtimes.in_apptainer(spec, environment, say), "python3"]
    elif image:
        if not image.startswith("/"):
            say(f"pyxis downloads {image} on the nodes. Name a file from enroot import as runtime.image instead.")
        python = [
            os.environ["SLURMTUNE_COMMAND_PYTHON"]
        ]  # pyxis starts only in a job, so the command's own Python has to do
    os.execvpe(python[0], [*python, *_INSIDE], environment)


def run_and_exit(work: Callable[[Message], None]) -> None:
    spec = json.loads(os.environ["SLURMTUNE_ORDER"])
    try:
        work(spec)
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as error:
        if not (known := as_stage_error(error)):
            raise
        print(redacted(str(known), secrets_of(spec)), flush=True)
        sys.exit(known.code)


if __name__ == "__main__":
    run_and_exit(_enter_runtime)
