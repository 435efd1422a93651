"""The released names of what is now in `job_spec`."""

from slurmtune_api.job_spec import KEY_VARIABLE, Hardware, Serving
from slurmtune_api.job_spec import JobSpec as Order

__all__ = ["KEY_VARIABLE", "Hardware", "Order", "Serving"]
