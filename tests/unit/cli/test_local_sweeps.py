"""`slurmtune run` and `plan` on a FineTuneSweep."""

import json
import signal
from pathlib import Path

import pytest

from slurmtune_cli import machine
from slurmtune_cli.local import ProgressBar
from slurmtune_cli.manifest import ManifestError, read_sweeps
from support.commands import slurmtune
from support.objects import run_manifest, sweep_manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def template(model, alpaca):
    sources = {"model": {"source": str(model)}, "datasets": [{"source": str(alpaca)}]}
    return sources | {"training": {"maxSteps": 4, "batchSize": 2}, "evaluation": {"prompts": 0}}


def write(folder, *documents):
    (folder / "sweep.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    return folder / "sweep.yaml"


def run(folder, sweep):
    return slurmtune("run", write(folder, sweep), "--root", folder / "root", "-o", "json")


def states(done):
    return [(place["name"], place.get("reason") or place["state"]) for place in done.json["leaderboard"]]


def test_a_file_with_a_run_means_that_run_unless_the_sweep_is_named(tmp_path):
    file = write(tmp_path, run_manifest("both"), sweep_manifest(), sweep_manifest(name="both", maxParallel=0))
    assert read_sweeps(file) == read_sweeps(file, "both") == []
    assert [sweep.metadata.name for sweep in read_sweeps(file, "sweep")] == ["sweep"]
    with pytest.raises(ManifestError, match="no run or sweep swep, only both, sweep"):
        read_sweeps(file, "swep")


def test_relative_paths_start_from_the_folder_in_the_template_and_in_values(tmp_path):
    values = {"datasets[10].source": ["b.jsonl", "org/rows", 7], "model": [{"source": "./m"}], "env[0].value": ["./x"]}
    template = {"datasets": [{"source": "a.jsonl"}] * 11, "env": [{"name": "A", "value": ""}]}
    parameters = [{"path": path, "values": own} for path, own in values.items()]
    with pytest.raises(ManifestError, match=r"datasets\[10\].source = 7 is wrong"):
        read_sweeps(write(tmp_path, sweep_manifest(template=template, parameters=parameters)))
    values["datasets[10].source"].pop()
    (sweep,) = read_sweeps(write(tmp_path, sweep_manifest(template=template, parameters=parameters)))
    assert sweep.spec.template.datasets[0].source == f"{tmp_path}/a.jsonl"
    expected = [[f"{tmp_path}/b.jsonl", "org/rows"], [{"source": f"{tmp_path}/m"}], ["./x"]]
    assert [parameter.values for parameter in sweep.spec.parameters] == expected


def test_a_plan_has_each_run_and_warns_of_the_budget(tmp_path, template):
    template["training"] = {"maxSteps": 10**9}
    file = write(tmp_path, sweep_manifest(template=template, budget={"gpuHours": 1e-6}))
    plan = slurmtune("plan", file, "-o", "json").json
    assert plan["runs"]["sweep-lr-0.001"]["values"] == {"training.learningRate": 1e-3}
    assert plan["estimatedGpuHours"] == 2 * plan["runs"]["sweep-lr-0.0001"]["plan"]["estimatedGpuHours"]
    assert "the budget is 1e-06" in plan["warnings"][0]
    assert slurmtune("plan", file, "--show", 1).out.count("row 1") == 1


def test_ctrl_c_stops_the_sweep_and_the_same_command_ranks_all_runs(tmp_path, monkeypatch, template):
    sweep = sweep_manifest([1e-6, 1e-2], template, qos={"high": 1})
    with monkeypatch.context() as patches:
        patches.setattr(ProgressBar, "show", lambda _, now: now.step == 2 and signal.raise_signal(signal.SIGINT))
        stopped = run(tmp_path, sweep)
    assert (stopped.code, stopped.json["reason"], states(stopped)) == (1, "Stopped", [("sweep-lr-1e-06", "Stopped")])

    done = run(tmp_path, sweep)
    assert (done.code, states(done)) == (0, [("sweep-lr-0.01", "Succeeded"), ("sweep-lr-1e-06", "Succeeded")])
    assert done.json["best"] == Path(done.json["adapterPath"]).parts[-3] == "sweep-lr-0.01"

    # An earlier command has spent the budget: finished runs are still ranked, and no GPU is taken for a new one.
    monkeypatch.setattr(machine, "visible_gpus", lambda: [machine.Gpu("Made-up", None, False, emulated=True)])
    entry = next(tmp_path.glob("root/*/sweep-lr-0.01/jobs/*-train.json"))
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"gpus": 1, "seconds": 7200}))
    spent = run(tmp_path, sweep_manifest([1e-3, 1e-4, 1e-2], template, budget={"gpuHours": 2}))
    assert (spent.code, spent.json["reason"], spent.json["gpuHours"]) == (1, "BudgetSpent", 2)
    assert states(spent) == [("sweep-lr-0.01", "Succeeded"), ("sweep-lr-0.001", "BudgetSpent")]
    assert "Step" not in spent.err and "Raise budget.gpuHours" in spent.err


def test_a_mistake_in_the_template_is_found_once(tmp_path, template):
    done = run(tmp_path, sweep_manifest(template=template | {"datasets": [{"source": "gone.jsonl"}]}))
    assert (done.code, done.json["reason"], done.json["runs"]["skipped"]) == (2, "DatasetNotFound", 1)
    assert "sweep-lr-0.0001: " in slurmtune("plan", tmp_path / "sweep.yaml").err


@pytest.mark.extended
def test_a_run_that_is_behind_is_stopped_and_the_next_one_starts(tmp_path, template):
    template["training"] = {"maxSteps": 150, "batchSize": 8}
    done = run(tmp_path, sweep_manifest([1e-2, 2e-2, 1e-7, 3e-2], template, earlyStopping=True))
    assert (done.code, done.json["runs"]["stopped"], done.json["runs"]["succeeded"]) == (0, 1, 3)
    assert states(done)[-1] == ("sweep-lr-1e-07", "StoppedEarly")
