"""`slurmtune init` against the real Slurm."""

from contextlib import contextmanager

import pytest

from localcluster.machine import JOB_USER
from slurmtune_cli import site_survey
from slurmtune_operator.standalone.profile import load_profile, profile_path
from support.commands import slurmtune


@pytest.fixture
def init(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(site_survey, "caller", lambda: JOB_USER)

    def run(cluster, *options, root=tmp_path / "it's # no path"):
        monkeypatch.setenv("PATH", str(cluster.slurm.commands_as(JOB_USER)), prepend=":")
        return slurmtune("init", "--root", root, *options)

    return run


@contextmanager
def changed(cluster, program, change, back):
    cluster.slurm.command(program, *change.split())
    try:
        yield
    finally:
        cluster.slurm.command(program, *back.split())


def test_it_writes_what_slurm_says_and_replaces_nothing_in_silence(init, cluster, tmp_path):
    done = init(cluster)
    assert done.code == 0 and "slurmtune doctor" in done.out
    spec, text = load_profile().spec, profile_path().read_text()
    assert (spec.scheduling.partitions, spec.gpus.per_node, spec.account, spec.min_gpus) == (["main"], 8, None, 0)
    assert spec.storage.root == str(tmp_path / "it's # no path") and not spec.offline
    assert "yours: tuning\n" in text and "high, low" in text and "or short: 2 nodes with 8 GPUs, up to 30:00" in text
    assert len(text.splitlines()) < 30 and not cluster.slurm.command("squeue", "--noheader")

    assert init(cluster, "--offline").code == 2 and profile_path().read_text() == text
    assert init(cluster, "--force", root="/a:b").code == 2 and profile_path().read_text() == text
    assert "slurmtune fetch" in init(cluster, "--offline", "--force").out and load_profile().spec.offline
    assert profile_path().with_suffix(".yaml.bak").read_text() == text


def test_it_needs_no_accounting(init, cluster_without_accounting):
    assert init(cluster_without_accounting).code == 0
    assert load_profile().spec.gpus.per_node == 8
    assert "account" not in profile_path().read_text().replace(str(profile_path().parents[1]), "").partition("env:")[0]


def test_it_finds_a_qos_that_the_partitions_take_and_a_place_for_jobs_with_no_gpu(init, cluster):
    qos = "--immediate modify qos {} set MinTRESPerJob=gres/gpu={}"
    partition = "update PartitionName=main {}"
    with changed(cluster, "sacctmgr", qos.format("strict", 1), qos.format("strict", -1)):
        with changed(cluster, "scontrol", partition.format("QoS=strict"), partition.format("QoS=")):
            assert init(cluster).code == 0
        spec = load_profile().spec
        assert (spec.scheduling.partitions, spec.prepare.scheduling.partitions) == (["main"], ["small"])

    every = "normal,low,high,capped,strict"
    with changed(cluster, "sacctmgr", qos.format(every, 1), qos.format(every, -1)):
        assert "every job will hold" in init(cluster, "--force").err
    assert load_profile().spec.min_gpus == 1

    jobs = "--immediate modify qos normal set MaxTRESPerJob=gres/gpu={}"
    with changed(cluster, "sacctmgr", jobs.format(0), jobs.format(-1)):
        assert init(cluster, "--force").code == 0
    assert load_profile().spec.scheduling.qos == "capped"
