import json
import shutil
import subprocess
from itertools import groupby

import pytest

from localcluster.machine import JOB_USER, JOBS_PYTHON, KUBERNETES_BIN, PROJECT, run
from support.bench import STEPS
from support.installs import install_outside_checkout
from support.objects import run_manifest

PLAIN_PEFT = """
import sys, torch, peft
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
tuned = model(torch.tensor([[20, 30]])).logits
with model.disable_adapter():
    print((tuned - model(torch.tensor([[20, 30]])).logits).abs().max().item())
"""


def test_apply_gives_an_adapter_and_finished_work_is_never_paid_for_twice(bench, tmp_path):
    data = shutil.copy(bench.storage / "xlam.jsonl", bench.storage / 'it\'s a "$(touch hacked)" `file` 100%j.jsonl')
    spec = {
        "datasets": [{"source": str(data)}],
        "data": {},
        "training": {"maxSteps": STEPS, "batchSize": 2, "learningRate": 5e-3},
    }
    watch = [KUBERNETES_BIN / "kubectl", f"--kubeconfig={bench.cluster.kubernetes.kubeconfig}", "get", "ftr", "-w"]
    with (tmp_path / "watch").open("w") as output, subprocess.Popen(watch, stdout=output) as watcher:
        try:
            first = bench.apply("main", switches=["slow"], **spec)
            step = first.trains()["progress"]["step"]
            first.until(lambda status: status["progress"]["step"] > step and "loss" in status["progress"])
            status = first.succeeds()
        finally:
            watcher.terminate()

    header, *rows = [line.split() for line in (tmp_path / "watch").read_text().splitlines()]
    assert header == ["NAME", "STATE", "REASON", "PROGRESS", "GPU-HOURS", "ACCURACY", "VALID-CALLS", "AGE"]
    states = [state for state, _ in groupby(row[1] for row in rows if row[0] == "main" and row[1].isalpha())]
    assert states[:4] == ["Preparing", "Queued", "Training", "Evaluating"]
    assert f"{STEPS}/{STEPS}" in first.kubectl("get")
    first.kubectl("wait", "--for=condition=Ready", "--timeout=5s")
    assert not first.get()["metadata"].get("finalizers")
    assert "Submitted job" in bench.kubectl("events", "--for=finetunerun/main")

    assert [job["nodes"] for job in status["jobs"] if job["stage"] == "train"] == ["node[1-2]"]
    first.assert_true_hours()
    assert status["cost"] == pytest.approx(2 * status["gpuHours"], rel=1e-3)
    assert status["accuracy"] == status["scores"]["tuned"]["accuracy"] > status["scores"]["base"]["accuracy"]
    assert float(run(JOBS_PYTHON, "-c", PLAIN_PEFT, status["adapterPath"], user=JOB_USER, cwd="/", env={})) > 0.01
    assert not first.checkpoints()

    first.edit(evaluation={"prompts": 2})
    assert first.succeeds()["scores"]["prompts"] == 2
    assert [stage for stage, *_ in first.accounted() if stage != "prepare"] == ["train", "evaluate", "evaluate"]

    hours = first.accounted_hours()
    first.edit(training={"seed": 1}, scheduling={"partitions": ["paused"]})
    assert first.reaches("Preparing", "PartitionDown")["history"][0]["adapterPath"] == status["adapterPath"]
    first.edit(training={"seed": None}, scheduling=None)
    assert first.succeeds()["adapterPath"] == status["adapterPath"]

    first.kubectl("delete")
    again = bench.apply("main", **spec).succeeds()
    assert (again["adapterPath"], again["scores"], again["gpuHours"]) == (status["adapterPath"], status["scores"], 0)
    assert first.accounted_hours() == hours


def test_deleting_a_run_stops_its_job_at_a_checkpoint_and_keeps_its_files(bench):
    doomed = bench.apply("deleted", switches=["slow"], resources={"gpus": 1})
    doomed.trains()
    doomed.kubectl("delete", "--timeout=200s")
    assert bench.queue() == []
    assert len(doomed.checkpoints()) == 1


@pytest.mark.extended
def test_an_install_from_a_git_url_trains(tmp_path, model, alpaca):
    if not (PROJECT / ".git").exists():
        pytest.skip("this copy is no git repository")
    commands = install_outside_checkout(tmp_path, f"git+file://{PROJECT}")
    manifest = run_manifest(model={"source": str(model)}, datasets=[{"source": str(alpaca)}])
    (tmp_path / "run.yaml").write_text(json.dumps(manifest))
    assert (
        json.loads(run(commands / "slurmtune", "run", "run.yaml", "-o", "json", cwd=tmp_path))["state"] == "Succeeded"
    )
