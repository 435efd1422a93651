"""One rank of a stage in a Slurm job."""

import os
import sys
from importlib.util import find_spec

from slurmtune_trainer.errors import InputError
from slurmtune_trainer.launcher.rank import conclude, tell

_PACKAGES = (
    "pydantic",
    "torch",
    "transformers",
    "peft",
    "trl",
    "datasets",
    "pyarrow",
    "jsonschema",
    "jinja2",
    "httpx2",
    "aiohttp",
    "yaml",
)


def run() -> None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise InputError(
            "PackageMissing", f"{sys.executable} lacks {', '.join(missing)}. Install slurmtune's trainer extra there."
        )
    from slurmtune_api.order import Order
    from slurmtune_trainer.job import Job, Seat
    from slurmtune_trainer.stages import run_stage

    order = Order.model_validate_json(os.environ["SLURMTUNE_ORDER"])
    run_stage(Job(order, tell, Seat.from_slurm(), deadline=float(os.environ["SLURMTUNE_DEADLINE"])))


if __name__ == "__main__":
    conclude(run)
