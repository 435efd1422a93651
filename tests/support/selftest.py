"""The self-test of `doctor --train` with no Slurm: all its workers are children of this process."""

import os
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from slurmtune_api.job_spec import JobSpec
from slurmtune_trainer.launcher.allocation import reserve_port
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.stages.selftest.inputs import FOR_CPUS, FOR_GPUS
from slurmtune_trainer.stages.selftest.suite import Suite, prepare_case
from slurmtune_trainer.stages.selftest.workers import LocalWorker, Workers

RESULTS = pytest.StashKey()


class LocalSuite(Suite):
    def has_tried(self, case):
        return any(result.name == case.name for result in self.results.cases)

    def check(self, case):
        prepare_case(case, self._spec, self._folder, self._scale)
        return super().check(case)


@contextmanager
def local_suite(folder, ranks, *, cuda=False, hang_seconds=240, scale=None, **worker_options):
    spec = JobSpec(
        job="selftest",
        stage="train",
        recipe={"model": {"source": "/unused"}, "datasets": [{"source": "/unused"}]},
        **dict.fromkeys(("directory", "scratch", "cache"), str(folder)),
        hardware={"gpus": ranks, "nodes": 1, "emulated": not cuda},
        gpus=ranks,
        ranks=ranks,
        cpus_per_rank=1,
    )
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]))
    variables = {"PYTHONPATH": path, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # as in a job
    with patch.dict(os.environ, variables), reserve_port() as port:
        infos = [RankInfo(rank, ranks, rank) for rank in range(ranks)]
        handles = [LocalWorker(info, port.getsockname()[1], **worker_options) for info in infos]
        with closing(Workers(handles, spec, hang_seconds, lambda: None)) as workers:
            suite = LocalSuite(spec, folder, scale or (FOR_GPUS if cuda else FOR_CPUS), workers)
            suite.start()
            yield suite
