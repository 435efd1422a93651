"""What `slurmtune init` makes of sites that the local cluster cannot be."""

import pytest

from slurmtune_cli import init
from slurmtune_cli.site_survey import Node, Place, Survey, partitions_in
from slurmtune_operator.slurm.commands import caller
from slurmtune_operator.standalone.profile import load_profile
from support.commands import slurmtune

SINFO = """Welcome to the cluster
cpu*|up|2-00:00:00|40|2|7800|(null)
a4|up|infinite|6|224|3800000|gpu:b200:8(S:0-1),shard:b200:64(S:0-1)
a4|up|infinite|1|224|3800000|gpu:b200:7(S:0-1)
true|up|1:00:00|3|8|30000|gpu:a100:1(S:0),gpu:1g.10gb:3(S:0,1)
empty|up|infinite|0|0|0|(null)
"""


def test_gpus_are_counted_by_the_usual_node():
    found = {partition.name: partition.node for partition in partitions_in(SINFO)}
    assert found == {
        "cpu": Node(0, None, 2, 7800),
        "a4": Node(8, "b200", 224, 3800000),
        "true": Node(4, None, 8, 30000),
    }


@pytest.mark.parametrize(("place", "gpu_type", "cpus"), [(1, "b200", None), (2, None, 2)])
def test_the_profile_fits_the_nodes_and_names_stay_text(place, gpu_type, cpus, monkeypatch, tmp_path):
    partitions = partitions_in(SINFO)
    main, small = Place(partitions[place], "007", "a#b"), Place(partitions[0], "007", "no")

    async def survey():
        return Survey(partitions, {"007": ["a#b", "no"], "x\ny: z": []}, main, small, None)

    monkeypatch.setattr(init, "survey", survey)
    monkeypatch.setattr(init.shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert slurmtune("init", "--root", "").code == 2
    assert slurmtune("init", "--root", tmp_path / "é😀/{user}").code == 0
    assert [path.name for path in (tmp_path / "é😀").iterdir()] == [caller()]
    spec = load_profile().spec
    assert (spec.account, spec.scheduling.qos, spec.scheduling.partitions) == ("007", "a#b", [main.partition.name])
    assert (spec.gpus.type, spec.resources.cpus_per_gpu, spec.env) == (gpu_type, cpus, [])
    assert (spec.prepare.scheduling.partitions, spec.prepare.scheduling.qos) == (["cpu"], "no")
    assert (spec.prepare.resources.memory_per_gpu, spec.storage.root) == ("7800Mi", f"{tmp_path}/é😀/{{user}}")


def test_away_from_slurm_nothing_is_written(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    done = slurmtune("init", "--root", tmp_path / "root")
    assert done.code == 1 and "login node" in done.err and not list(tmp_path.iterdir())
