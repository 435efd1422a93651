"""make test-upgrade FROM=COMMIT: runs begin under that commit's chart and operator, and end under these."""

import os
import sys

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import PROJECT, run
from support.tiny import assert_same_weights

EARLIER = os.getenv("UPGRADE_FROM")


@pytest.mark.skipif(not EARLIER, reason="make test-upgrade FROM=COMMIT runs this")
def test_runs_that_an_earlier_operator_began_finish_under_this_one(bench, tmp_path):
    run("git", "clone", "--no-checkout", PROJECT, checkout := tmp_path / "earlier")
    run("git", "checkout", run("git", "rev-parse", EARLIER, cwd=PROJECT).strip(), cwd=checkout)
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(tmp_path / "env/bin/pip", "install", "--constraint", checkout / "requirements.lock", f"{checkout}[operator]")
    bench.cluster.daemons.stop("operator")
    bench.cluster.install_chart(checkout, env=[{"name": "USER", "value": "slurmtune"}])  # 0.1.0 crashes without it
    bench.cluster.start_operator("--poll-seconds=1", program=tmp_path / "env/bin/slurmtune-operator")

    spec = {"switches": ["slow"], "data": {}, "evaluation": {"prompts": 2}, "resources": {"gpus": 1}}
    going, resting = bench.apply("going", **spec), bench.apply("resting", **spec)
    resting.trains()
    resting.edit(suspend=True)
    resting.reaches("Suspended")
    job = going.trains()["jobs"][-1]["id"]

    bench.cluster.daemons.stop("operator")
    bench.cluster.install_chart()
    wait_until(lambda: "holdoutCurve" in bench.kubectl("explain", "ftr.status.progress"))
    bench.start_operator()
    resting.edit(suspend=False)
    for one in (going, resting):
        assert one.succeeds()["scores"]["rows"]
        one.assert_true_hours()
    assert [one["id"] for one in going.last["jobs"] if one["stage"] == "train"] == [job]
    assert (len(going.last["jobs"]), resting.outcomes()) == (3, ["Stopped", "Completed"])
    assert_same_weights(going.last["adapterPath"], resting.last["adapterPath"], exactly=True)
