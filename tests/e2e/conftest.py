import os
import shutil
from pathlib import Path

import pytest

from localcluster import machine
from localcluster.cluster import Cluster
from support.bench import Bench
from support.installs import install_outside_checkout
from support.login_node import LoginNode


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
def user(worker_id, model, alpaca, pairs):
    """On the login node of a cluster that has only Slurm."""
    if problem := machine.obstacle():
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)
    name = f"{os.getenv('CLUSTER_NAME', 'test')}-{worker_id}-login"
    Cluster(name).destroy()
    cluster = Cluster(name, os.getenv("SLURM_RELEASE", "24.11"))
    try:
        cluster.start_slurm()
        (user := LoginNode(cluster)).install()
        user.init()
        shutil.copytree(model, user.home / "model").chmod(0o755)
        shutil.copytree(Path(__file__).with_name("faults"), user.home / "faults")
        for data in (alpaca, pairs):
            shutil.copyfile(data, user.home / data.name)
        assert not cluster.daemons.pid("apiserver") and not cluster.daemons.pid("slurmrestd")
        yield user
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
