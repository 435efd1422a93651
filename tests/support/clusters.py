"""A local cluster for one pytest worker."""

import os
from contextlib import contextmanager

import pytest

from localcluster import machine
from localcluster.cluster import Cluster


@contextmanager
def new_cluster(label, **options):
    """Not yet started, and stopped at the end. Where none can start, the test is skipped, or in CI fails."""
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    name = f"{os.getenv('CLUSTER_NAME', 'test')}-{label}"
    Cluster(name).destroy()
    cluster = Cluster(name, os.getenv("SLURM_RELEASE", "24.11"), **options)
    try:
        yield cluster
    finally:
        cluster.down()
