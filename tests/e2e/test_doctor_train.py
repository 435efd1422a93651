"""`slurmtune doctor --train`, through the operator and Slurm. tests/gpu and test_selftest.py have the cheaper parts."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from localcluster.daemons import wait_until
from slurmtune_trainer.stages.selftest.cases import CASES

pytestmark = pytest.mark.xdist_group("busy")
PLANTS_A_CRASH = """
import os, sys
if sys.orig_argv[3:4] == ["slurmtune_trainer.stages.selftest.worker"] and os.environ["SLURM_PROCID"] == "1":
    if not os.path.exists(mark := os.environ["MARK"]):
        open(mark, "w").close()
        from slurmtune_trainer.training.trainer import Trainer
        def crash(*_):
            raise RuntimeError("planted fault, with " + os.environ["TOKEN"])
        Trainer.train_step = crash
"""


def assert_nothing_is_left(bench):
    wait_until(lambda: not bench.kubectl("get", "ftr"))
    assert not list(bench.storage.glob("scratch/*/selftest-*/*/checkpoints"))


@pytest.mark.extended
def test_a_short_self_test_passes_and_names_what_it_left_out(bench, tmp_path):
    done = bench.cli("doctor", "--train", "--no-hub", "--gpus=2", "--for=1s", cwd=tmp_path)
    assert done.code == 0, done
    assert re.search(rf"ok +training +of {len(CASES)} cases, 1 passed, {len(CASES) - 1} left out", done.out)
    assert re.search(r"2 x CPU, on 2 nodes.*\n.*\nok +dense lora ddp +[\d,]+ .*\n +held-out loss", done.out)
    assert f"Left out (no time: raise --for): {CASES[1].name}, {CASES[2].name}" in done.out
    attached = json.loads((tmp_path / "slurmtune-doctor.json").read_text())
    assert attached["passed"] and {"torch", "transformers"} <= attached["training"]["hosts"][1]["versions"].keys()
    assert_nothing_is_left(bench)


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_every_case_that_cpus_allow_passes_on_two_nodes(bench, tmp_path):
    done = bench.cli("doctor", "--train", "--no-hub", "--for=20m", "-o", "json", cwd=tmp_path, timeout=1700)
    assert done.code == 0, done
    assert {case["name"]: case["result"] for case in done.json["training"]["cases"]} == {
        case.name: "skipped" if case.kernels == "compiled" else "ok" for case in CASES
    }
    assert_nothing_is_left(bench)


@pytest.mark.extended
def test_a_crash_on_another_node_fails_one_case_and_shows_no_secret(bench, tmp_path):
    (site := bench.storage / "crashing").mkdir()
    site.chmod(0o777)
    (site / "sitecustomize.py").write_text(PLANTS_A_CRASH)
    (site / "hosts").write_text("node2\nnode1\n")  # so rank 0 does not host the rendezvous
    bench.secret("token", value="hunter2-hunter2")
    values = {"PYTHONPATH": site, "MARK": site / "mark", "SLURM_DISTRIBUTION": "arbitrary"}
    (site / "site.sh").write_text(
        "".join(f"export {k}={v}\n" for k, v in values.items()) + f"export SLURM_HOSTFILE={site}/hosts\n"
    )
    env = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}}]
    profile = bench.profile(
        "crashing", sourceFiles=[f"{site}/site.sh"], env=bench.cluster.profile()["spec"]["env"] + env
    )
    options = ["--profile", profile, "--gpus=2", "--for=90s", "--file", tmp_path / "found.json"]
    done = bench.cli("doctor", "--train", "--no-hub", *options)
    assert done.code == 1 and "Rank 1 on node1: RuntimeError: planted fault, with ***" in done.out, done
    attached = (tmp_path / "found.json").read_text()
    first, second, *others = json.loads(attached)["training"]["cases"]
    assert (first["result"], second["result"]) == ("failed", "ok") and "in crash" in first["trace"]
    assert "failed" not in {case["result"] for case in others}
    logs = "".join(log.read_text() for log in bench.storage.glob("runs/default/selftest-crashing/logs/*"))
    assert "planted fault" in logs and "hunter2" not in attached + done.out + logs
    assert_nothing_is_left(bench)


@pytest.mark.extended
def test_a_job_that_is_cancelled_leaves_its_results_so_far_and_no_scratch(bench, tmp_path):
    def has_a_result():
        files = bench.storage.glob("runs/default/selftest-cancelled/logs/*.json")
        return any(json.loads(file.read_text())["cases"] for file in files)

    options = ["--profile", bench.profile("cancelled"), "--nodes=1", "--gpus=0", "-o", "json"]
    with ThreadPoolExecutor() as pool:
        doctor = pool.submit(bench.cli, "doctor", "--train", "--no-hub", *options, cwd=tmp_path)
        wait_until(has_a_result, 600)
        bench.cluster.slurm.cancel_jobs()
    found = doctor.result().json
    assert doctor.result().code == 1 and found["checks"][-1]["result"] == "failed", doctor.result()
    assert found["training"]["cases"][0]["result"] == "ok" and not found["training"]["isComplete"]
    assert_nothing_is_left(bench)
