"""From two files to an answer, and on from there, with the installed command on the local cluster."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from localcluster.machine import PROJECT
from support.bench import Run
from support.endpoints import KEY
from support.objects import endpoint_manifest, run_manifest, sweep_manifest
from support.tiny import CITIES, assert_same_weights, write_jsonl

pytestmark = pytest.mark.extended
LEARNS = {"lora": {"targets": ["v_proj", "down_proj", "up_proj", "lm_head"]}}


def trips(numbers):
    turns = (
        [("user", f"Trip {number} to {CITIES[number % 2]}"), ("assistant", CITIES[number % 2])] for number in numbers
    )
    return [{"messages": [{"role": role, "content": text} for role, text in row]} for row in turns]


@pytest.fixture
def cli(bench, model, tmp_path):
    """In a folder with a model, and the README's two files."""
    shutil.copytree(model, tmp_path / "model")
    write_jsonl(tmp_path / "train.jsonl", trips(range(64)))
    write_jsonl(tmp_path / "validation.jsonl", trips(range(64, 76)))

    def cli(*arguments, documents=(), **options):
        if documents:
            (tmp_path / arguments[1]).write_text("\n---\n".join(map(json.dumps, documents)))
        return bench.cli(*arguments, cwd=tmp_path, **options or {"stdin": subprocess.DEVNULL})

    return cli


def readme_run():
    first = YAML(typ="safe").load(re.search("```yaml\n(.*?)```", (PROJECT / "README.md").read_text(), re.DOTALL)[1])
    first["spec"] |= LEARNS | {"model": {"source": "./model"}, "checkpoint": {"snapshots": "epoch"}}
    first["spec"]["training"] |= {"batchSize": 4, "learningRate": 1e-2, "schedule": "constant", "warmupSteps": 0}
    first["spec"]["training"] |= {"validateEvery": "epoch"}
    return first


def test_from_submit_to_chat_and_one_epoch_more(bench, cli, tmp_path):
    first = readme_run()
    done = cli("submit", "first.yaml", documents=[first])
    assert (done.code, "slurmtune chat first" in done.err, "Selected" in done.out) == (0, True, True), done
    before = Run(bench, "first").succeeds()
    scored = json.loads(Path(before["answersPath"]).read_text().splitlines()[0])
    done = cli("chat", "first", input=scored["asked"])
    assert done.out == f"{scored['tuned']['answer']}\n" == f"{scored['reference']}\n", done
    assert cli("submit", "first.yaml", "-o", "json").json["jobs"] == before["jobs"]

    first["spec"]["training"]["epochs"] += 1
    after = cli("submit", "first.yaml", "-o", "json", documents=[first]).json
    assert (after["state"], after["progress"]["step"], before["progress"]["step"]) == ("Succeeded", 64, 48)
    earlier = re.search(r"Earlier +(first@\w+)", cli("status", "first").out)[1]
    assert cli("pull", earlier).code == cli("pull", "first", "--step", before["selectedStep"]).code == 0
    for folder in (earlier, f"first-step-{before['selectedStep']}"):
        assert_same_weights(tmp_path / folder, before["adapterPath"], exactly=True)
    loss = cli("compare", earlier, "first", "-o", "json").json["metrics"]["loss"]
    assert [loss["a"], loss["b"]] == [status["scores"]["tuned"]["loss"] for status in (before, after)]

    bench.secret("endpoint", key=KEY)
    endpoint = endpoint_manifest("ask", runs=["first"], engine="transformers")
    assert cli("submit", "both.yaml", documents=[endpoint, first]).code == 0
    assert cli("chat", "ask", scored["asked"]).out == f"{scored['reference']}\n"
    assert "refuses it: The prompt has" in cli("chat", "fte/ask", input="Trip " * 5000).err
    assert re.search(r"first +Succeeded.*\nfte/ask +Serving", cli("list").out)


def test_finish_and_undo(bench, cli):
    run = bench.apply("long", switches=["slow"])
    run.trains()
    assert cli("finish", "long").code == 0
    step = run.reaches("Succeeded", "FinishedEarly")["finishedStep"]
    assert f"early, at step {step}" in cli("status", "long").out
    assert cli("finish", "long", "--undo").code == 0
    assert "finishedStep" not in run.succeeds()
    earlier = re.search(rf"(long@\w+) +finished at step {step}", cli("status", "long").out)[1]
    assert cli("pull", earlier).code == 0
    assert "has ended its training already" in cli("finish", "long").out


def test_a_sweep_is_followed_through_an_edit_and_its_runs_compared(cli):
    template = readme_run()["spec"]
    template["training"]["epochs"] = 1
    first = cli("submit", "rates.yaml", "-o", "json", documents=[sweep_manifest([1e-7, 1e-2], template, "rates")]).json
    assert (first["state"], first["best"]) == ("Succeeded", "rates-lr-0.01")
    assert re.search("loss .* B is better", cli("compare", "rates-lr-1e-07", "rates").out)
    template["training"]["seed"] = 1
    second = cli("submit", "rates.yaml", "-o", "json", documents=[sweep_manifest([1e-2], template, "rates")]).json
    assert second["leaderboard"][0]["objective"] not in (None, first["leaderboard"][0]["objective"])
    done = cli("submit", "absent.yaml", documents=[run_manifest("absent", model=template["model"])])
    assert (done.code, "Only a relative path is pushed" in done.err) == (1, True), done
