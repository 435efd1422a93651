"""Paths in a manifest, and the settings that a task refuses."""

import base64
import json

import pytest

from slurmtune_cli.manifest import ManifestError, read_runs
from support.commands import slurmtune
from support.objects import profile_manifest, run_manifest

CODE = "def grade(sample, item): return len(sample['output_text']) / 100 < 1"


def read(folder, **spec):
    (folder / "run.yaml").write_text(json.dumps(run_manifest(**spec)))
    return read_runs(folder / "run.yaml")[0].spec


def test_files_of_graders_and_benchmarks_start_from_the_manifests_folder(tmp_path):
    (tmp_path / "marker").write_text(CODE)
    sources = ["marks/brief.py", "marker", "/opt/brief.py", CODE, f"{CODE}\n# see brief.py", f"{CODE} # {'x' * 300}"]
    graders = [{"name": f"g{number}", "type": "python", "source": one} for number, one in enumerate(sources)]
    benchmarks = [{"task": "own", "source": "tasks"}, {"task": "mmlu"}]
    evaluation = read(tmp_path, evaluation={"graders": graders, "benchmarks": benchmarks}).evaluation
    expected = [f"{tmp_path}/marks/brief.py", f"{tmp_path}/marker", *sources[2:]]
    assert [grader.source for grader in evaluation.graders] == expected
    assert [benchmark.source for benchmark in evaluation.benchmarks] == [f"{tmp_path}/tasks", None]


@pytest.mark.parametrize(
    ("task", "spec", "words"),
    [
        ("predict", {"evaluation": {"gate": [{"metric": "loss", "max": 1}]}}, "scores nothing"),
        ("predict", {"evaluation": {"graders": [{"name": "same", "type": "exact"}]}}, "scores nothing"),
        ("predict", {"evaluation": {"benchmarks": [{"task": "mmlu"}]}}, "scores nothing"),
        ("predict", {"evaluation": {"datasets": [{"source": "/rows"}]}}, "scores nothing"),
        ("predict", {"output": {"merge": True}}, "no weights"),
        ("predict", {"output": {"hub": {"repo": "a/b"}}}, "no weights"),
        ("predict", {"tracking": ["wandb"]}, "no curves"),
        ("predict", {"datasets": [{"source": "/rows", "share": 1}]}, "each row once"),
        ("predict", {"model": {"source": "/model", "fromScratch": True}}, "a trained model"),
        ("evaluate", {"evaluation": {"datasets": [{"source": "/rows"}]}}, "a name"),
    ],
)
def test_a_task_refuses_what_only_training_can_use(tmp_path, task, spec, words):
    assert read(tmp_path, task="sft", **spec)
    with pytest.raises(ManifestError, match=words):
        read(tmp_path, task=task, **spec)


def test_only_rows_to_score_have_a_name(tmp_path):
    named = [{"name": "math", "source": "/rows"}]
    assert read(tmp_path, task="evaluate", evaluation={"datasets": named})
    with pytest.raises(ManifestError, match=r"name belongs in evaluation\.datasets"):
        read(tmp_path, datasets=named)


def test_render_gives_a_prediction_all_its_gpus_and_its_limit(tmp_path):
    run = run_manifest(task="predict", evaluation={"maxNewTokens": 9}, resources={"gpus": 4, "nodes": 2})
    (tmp_path / "both.yaml").write_text("\n---\n".join(map(json.dumps, [run, profile_manifest()])))
    script = slurmtune("render", tmp_path / "both.yaml").out
    job = json.loads(base64.b64decode(script.partition("<<'-END'\n")[2].partition("-END")[0]))["jobs"]["train"]
    assert {"--nodes=2", "--ntasks=4"} <= set(job["options"])
    assert (job["order"]["recipe"]["task"], job["order"]["evaluation"]["maxNewTokens"]) == ("predict", 9)
