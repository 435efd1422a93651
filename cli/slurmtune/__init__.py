"""Fine-tune language models from Python, on this machine or on a cluster. docs/python.md has examples.

    run = slurmtune.submit("first.yaml")
    print(run.wait().headline)
    adapter = run.pull()

The names in `__all__` keep working in every later release. Modules that start with an underscore are internal.
"""

from slurmtune._cluster import Handle, get, submit
from slurmtune._errors import ClusterError, Error, InputError, RunError
from slurmtune._local import Preview, plan, run
from slurmtune._manifests import Manifest

__all__ = [
    "ClusterError",
    "Error",
    "Handle",
    "InputError",
    "Manifest",
    "Preview",
    "RunError",
    "get",
    "plan",
    "run",
    "submit",
]
