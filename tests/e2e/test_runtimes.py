import json
import re
from pathlib import Path

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, JOBS_PYTHON, run
from support.bench import PATIENCE_SECONDS
from support.objects import run_manifest
from support.tiny import weights_of

# The local Slurm has no pyxis. This notes its options, and starts the task with the image's python3 in their place.
SRUN = """#!/bin/bash
for word; do case $word in --container-*|--no-container-*) echo "pyxis $word";; *) rest+=("$word");; esac; done
echo "GPUs for enroot: $NVIDIA_VISIBLE_DEVICES"
PATH={image}:$PATH exec {real} "${{rest[@]}}"
"""


def test_an_image_is_started_through_pyxis_with_the_folders_that_the_run_needs(bench):
    (shim := bench.storage / "pyxis").mkdir()
    (shim / "srun").write_text(SRUN.format(image=JOBS_PYTHON.parent, real=bench.cluster.slurm.bin / "srun"))
    (shim / "srun").chmod(0o755)
    profile = bench.profile("image", runtime={"image": "registry#team/trainer:1", "mounts": ["/usr/share"]})
    path = {"name": "PATH", "value": f"{shim}:$PATH"}
    contained = bench.apply("contained", profile=profile, env=[path], training={"maxSteps": 2}, resources={"gpus": 1})
    contained.succeeds()
    for stage in ("prepare", "train"):
        options = dict(re.findall(r"pyxis --container-(\w+)=(.*)", contained.logs(stage)))
        assert options["image"] == "registry#team/trainer:1"
        assert options["mounts"] == f"{bench.storage}:{bench.storage},/usr/share:/usr/share"
        overriding = set(options["env"].split(","))
        assert {"PYTHONPATH", "FAULTS", "HF_HOME", "NVIDIA_VISIBLE_DEVICES"} <= overriding and "PATH" not in overriding
        assert "GPUs for enroot: void" in contained.logs(stage)


def test_doctor_passes_with_warnings_on_a_small_worker_with_no_home_and_rank_0_off_the_batch_node(bench):
    (site := bench.storage / "site").mkdir()
    (site / "sudo").write_text("#!/bin/sh\necho '(ALL) NOPASSWD: ALL'\n")
    (site / "sudo").chmod(0o755)
    (site / "hosts").write_text("node2\nnode1\n")
    setup = f"export PATH={site}:$PATH CC=false SLURM_DISTRIBUTION=arbitrary SLURM_HOSTFILE={site}/hosts\n"
    (site / f"{JOB_USER}.sh").write_text(setup)
    env = [{"name": "HOME", "value": "/nonexistent"}, {"name": "HF_HUB_OFFLINE", "value": "1"}]
    profile = bench.profile(
        "site",
        sourceFiles=[f"{site}/{{user}}.sh"],
        env=bench.cluster.profile()["spec"]["env"] + env,
        resources={},
        prepare={"scheduling": {"partitions": ["small"]}},
    )
    done = bench.cli("doctor", "--profile", profile, "--no-hub")
    assert done.code == 0, done
    assert re.findall(r"^(?!ok)(\w+) +(\w+)", done.out, re.MULTILINE) == [("WARNING", "sudo"), ("WARNING", "compiler")]
    assert f"{JOB_USER} can sudo" in done.out and "2 ranks on 2 nodes" in done.out
    (ledger,) = bench.storage.glob("runs/default/doctor-site/jobs/*train*")
    assert "node1 cannot compile" in json.loads(ledger.read_text())["report"]["checks"]["compiler"]["detail"]  # rank 1


@pytest.mark.xdist_group("busy")
def test_a_rendered_script_does_a_whole_run_under_plain_sbatch(bench, tmp_path):
    spec = {
        "model": {"source": str(bench.storage / "model")},
        "datasets": [{"source": str(bench.storage / "xlam.jsonl")}],
    }
    spec |= {"training": {"maxSteps": 4}, "resources": {"gpus": 2, "nodes": 2}, "evaluation": {"prompts": 1}}
    spec["env"] = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]
    root = bench.storage / "it's 100% $(plain)"
    (setup := bench.storage / "site's setup.sh").write_text("echo The site is set up\n")
    profile = bench.cluster.profile(storage={"root": str(root)}, sourceFiles=[str(setup)])
    del profile["spec"]["slurm"]
    (tmp_path / "profile.yaml").write_text(json.dumps(profile))
    shell = {"PATH": "/usr/bin:/bin", "SLURM_CONF": str(bench.cluster.slurm.conf), "TOKEN": "from the shell"}

    def last_log_of(**changes):
        (tmp_path / "run.yaml").write_text(json.dumps(run_manifest("plain", **spec | changes)))
        script = bench.cli("render", tmp_path / "run.yaml", "--profile", tmp_path / "profile.yaml").out
        run(bench.cluster.slurm.bin / "sbatch", input=script, env=shell, user=JOB_USER, group=JOB_USER, cwd="/")
        wait_until(lambda: not bench.queue(), PATIENCE_SECONDS, "the script's jobs")
        return max(root.glob("default/plain/logs/*"), key=lambda path: path.stat().st_mtime).read_text()

    log = last_log_of(evaluation={"prompts": 1, "gate": [{"metric": "loss", "max": 0.01}]}, output={"merge": True})
    assert (done := re.search("The gate failed. The results are in (.*)", log)), log
    assert log.count("The site is set up") == 1
    assert weights_of(Path(done[1], "adapter")) and Path(done[1], "report.html").exists()
    entries = [
        json.loads(path.read_text())
        for path in sorted(root.glob("default/plain/jobs/*"), key=lambda p: p.stat().st_mtime)
    ]
    jobs = [(entry["stage"], entry["gpus"]) for entry in entries]
    assert jobs == [("prepare", 0), ("train", 2), ("evaluate", 1), ("evaluate", 0)]
    assert weights_of(Path(done[1], "model"))
    spent = sum(entry["gpus"] * entry["seconds"] for entry in entries) / 3600
    assert "The budget is spent" in last_log_of(evaluation={"prompts": 2}, budget={"gpuHours": 0.99 * spent})
    assert "Done. The results" in last_log_of()
