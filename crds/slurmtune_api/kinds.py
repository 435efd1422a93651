"""The kinds, by their names."""

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep

Workload = FineTuneRun | FineTuneEndpoint
"""What has Slurm jobs of its own."""
NAMESPACED: list[type[Resource]] = [FineTuneRun, FineTuneSweep, FineTuneEndpoint]
KINDS: dict[str, type[Resource]] = {kind.__name__: kind for kind in NAMESPACED} | {"SlurmProfile": SlurmProfile}
