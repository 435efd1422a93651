"""`slurmtune fetch`, inside the jobs' runtime on a login node: downloads all that a job's spec names."""

import logging
import sys
from importlib.util import find_spec
from pathlib import Path

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.offline import copies_in
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.fetch import run_and_exit, say

_PACKAGES = ("pydantic", "huggingface_hub", "datasets", "safetensors")


def fetch(order: Message) -> None:
    if missing := ", ".join(name for name in _PACKAGES if not find_spec(name)):
        raise InputError(
            "PackageMissing", f"{sys.executable} lacks {missing}. Install slurmtune's trainer extra there."
        )
    from slurmtune_api.benchmarks import Benchmark
    from slurmtune_api.job_spec import JobSpec
    from slurmtune_api.recipe import BaseModelSpec
    from slurmtune_trainer.data.sources.dataset import copy_for_offline
    from slurmtune_trainer.hub import model_files
    from slurmtune_trainer.hub.downloads import downloads_of
    from slurmtune_trainer.metrics import benchmarks

    logging.basicConfig(format="%(message)s")
    spec = JobSpec.model_validate(order)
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


if __name__ == "__main__":
    run_and_exit(fetch)
