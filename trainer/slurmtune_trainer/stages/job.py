"""All that a stage works with, in a Slurm job or on a laptop. A stage hands lower layers only the parts they use."""

import math
from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.reporting.report_data import public_recipe
from slurmtune_trainer.runtime.reporter import Reporter, SendMessage, StopSignal
from slurmtune_trainer.runtime.tracking.trackers import Trackers
from slurmtune_trainer.runtime.workspace import Workspace


class Job:
    def __init__(
        self, spec: JobSpec, send: SendMessage, rank_info: RankInfo | None = None, deadline: float = math.inf
    ) -> None:
        self.spec, self.rank_info, self.deadline = spec, rank_info or RankInfo(), deadline
        self.workspace = Workspace(spec)
        self.reporter, self.stop = Reporter(send, self.rank_info.rank), StopSignal()

    def trackers(self, prepared: Prepared, first_step: int | None = None) -> Trackers:
        """Only rank 0's trackers log anything."""
        directory = Path(self.spec.directory)
        return Trackers(
            self.spec.tracking if self.rank_info.rank == 0 else [],
            name=f"{directory.parent.name}/{directory.name}",
            key=digest([self.spec.directory, prepared.fingerprint]),
            folder=self.workspace.results,
            config=public_recipe(prepared.recipe).wire(),
            first_step=first_step,
        )
