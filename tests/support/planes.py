"""An API server with no Slurm and no operator, for tests that install and uninstall, or write status themselves."""

import os

import pytest

from localcluster import machine
from localcluster.cluster import Cluster


def programs():
    """The folder with kubectl, helm and actionlint."""
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    machine.install("24.11")
    return machine.KUBERNETES_BIN


def control_plane(name):
    programs()
    Cluster(name).destroy()
    cluster = Cluster(name)
    try:
        cluster.kubernetes.start()
        yield cluster
    finally:
        cluster.down()
