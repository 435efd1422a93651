import shutil
from pathlib import Path

import pytest

from localcluster import machine
from support.bench import Bench
from support.clusters import new_cluster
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
    with new_cluster(worker_id) as cluster:
        cluster.up()
        yield cluster


@pytest.fixture(scope="package")
def cluster_without_accounting(worker_id):
    """Only slurmctld and the nodes."""
    with new_cluster(f"{worker_id}-bare", accounting=False) as cluster:
        cluster.start_slurm()
        yield cluster


@pytest.fixture(scope="package")
def user(worker_id, model, alpaca, pairs):
    """On the login node of a cluster that has only Slurm."""
    with new_cluster(f"{worker_id}-login") as cluster:
        cluster.start_slurm()
        (user := LoginNode(cluster)).install()
        user.init()
        shutil.copytree(model, user.home / "model").chmod(0o755)
        shutil.copytree(Path(__file__).with_name("faults"), user.home / "faults")
        for data in (alpaca, pairs):
            shutil.copyfile(data, user.home / data.name)
        assert not cluster.daemons.pid("apiserver") and not cluster.daemons.pid("slurmrestd")
        yield user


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
