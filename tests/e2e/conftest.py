import os
import shutil
from pathlib import Path

import pytest

from localcluster import machine
from localcluster.cluster import Cluster
from support.bench import Bench
from support.installs import install_outside_checkout


def pytest_itemcollected(item):
    """Each pytest worker has a cluster of its own. It stops when the worker goes on to other tests.

    Those that fill the cores are in "busy" with those that have a time limit, so that the two never meet.
    """
    if not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group("quiet"))


@pytest.fixture(scope="package")
def cluster(worker_id):
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    name = f"{os.getenv('CLUSTER_NAME', 'test')}-{worker_id}"
    Cluster(name).destroy()
    cluster = Cluster(name, os.getenv("SLURM_RELEASE", "24.11"))
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.down()


@pytest.fixture(scope="package")
def cluster_without_accounting(worker_id):
    """Only slurmctld and the nodes."""
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    name = f"{os.getenv('CLUSTER_NAME', 'test')}-{worker_id}-bare"
    Cluster(name).destroy()
    cluster = Cluster(name, os.getenv("SLURM_RELEASE", "24.11"), accounting=False)
    try:
        cluster.start_slurm()
        yield cluster
    finally:
        cluster.down()


@pytest.fixture(scope="package")
def _bench(cluster, model, xlam, alpaca, tmp_path_factory):
    """The operator runs from a wheel, so these tests also show that the wheel is whole."""
    shutil.copytree(model, cluster.storage / "model").chmod(0o755)
    shutil.copytree(Path(__file__).with_name("faults"), cluster.storage / "faults")
    for data in (xlam, alpaca):
        shutil.copyfile(data, cluster.storage / data.name)
    programs = install_outside_checkout(tmp_path_factory.mktemp("wheel"), machine.PROJECT)
    return Bench(cluster, programs / "slurmtune-operator")


@pytest.fixture
def bench(_bench):
    _bench.start_operator()
    yield _bench
    _bench.tidy()


@pytest.fixture(scope="package")
def unbroken(_bench):
    """The adapter of the standard run on two nodes, with nothing in its way."""
    _bench.start_operator()
    return _bench.apply("unbroken").succeeds()["adapterPath"]
