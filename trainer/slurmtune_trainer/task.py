"""The entry point of a Slurm task, which is one rank of a stage. Training tasks, such as sft, are in tasks/."""

import os
import sys
from importlib.util import find_spec

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.garbage import collect_rarely
from slurmtune_trainer.launcher.rank import notify_launcher, run_and_exit

_TRAINING_PACKAGES = ("torch", "transformers", "peft", "trl", "datasets")
_OTHER_PACKAGES = ("pydantic", "pyarrow", "jsonschema", "jinja2", "httpx2", "aiohttp", "yaml")


def run() -> None:
    collect_rarely()
    if missing := [name for name in _TRAINING_PACKAGES + _OTHER_PACKAGES if not find_spec(name)]:
        raise InputError(
            "PackageMissing", f"{sys.executable} lacks {', '.join(missing)}. Install slurmtune's trainer extra there."
        )
    from slurmtune_api.job_spec import JobSpec
    from slurmtune_trainer.modeling.mesh import RankInfo
    from slurmtune_trainer.runtime.fitting import fitting_sender
    from slurmtune_trainer.stages.dispatch import run_stage
    from slurmtune_trainer.stages.job import Job

    spec = JobSpec.model_validate_json(os.environ["SLURMTUNE_ORDER"])
    send = fitting_sender(notify_launcher, spec.evaluation)
    run_stage(Job(spec, send, RankInfo.from_slurm(), deadline=float(os.environ["SLURMTUNE_DEADLINE"])))


if __name__ == "__main__":
    run_and_exit(run)
