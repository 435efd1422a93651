"""`slurmtune fetch`, inside the jobs' runtime on a login node: downloads all that a job's spec names."""

import os
from collections.abc import Callable
from pathlib import Path

from slurmtune_api.benchmarks import Benchmark
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_trainer.core.offline import copies_in
from slurmtune_trainer.data.sources.dataset import copy_for_offline
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.hub.downloads import downloads_of
from slurmtune_trainer.metrics import benchmarks


def fetch(say: Callable[[str], None]) -> None:
    spec = JobSpec.model_validate_json(os.environ["SLURMTUNE_ORDER"])
    cache = Path(spec.cache)
    for download in downloads_of(spec):
        if isinstance(download, BaseModelSpec):
            model_files.download(download, say)
        elif isinstance(download, Benchmark):
            benchmarks.fetch(download, cache, say, for_offline=True)
        elif not download.source.startswith("/"):
            copy_for_offline(download, copies_in(cache), say)
    if spec.serving and spec.serving.engine == "vllm":
        from slurmtune_trainer.serving import vllm

        vllm.program(spec, say)
