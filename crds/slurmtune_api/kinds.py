"""The kinds, by their names."""

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep

Workload = FineTuneRun | FineTuneEndpoint
"""What has Slurm jobs of its own."""
Subject = Workload | FineTuneSweep
SHORT_NAMES: dict[str, type[Subject]] = {"ftr": FineTuneRun, "fts": FineTuneSweep, "fte": FineTuneEndpoint}
KINDS: dict[str, type[Resource]] = {kind.__name__: kind for kind in SHORT_NAMES.values()}
KINDS[SlurmProfile.__name__] = SlurmProfile
