"""`slurmtune fetch`, with this Python as the jobs' runtime. e2e/test_offline_site.py has the jobs."""

import json
import sys
from pathlib import Path

import pytest

from support.commands import slurmtune
from support.hub import hub_handler, serving
from support.objects import endpoint_manifest, run_manifest, sweep_manifest

WEIGHTS = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same again"}
REPOSITORIES = {f"org/{name}": WEIGHTS for name in ("a", "b", "served", "random", "teacher")}
REPOSITORIES["org/adapter"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
DATA = {"datasets": [{"source": "./not-here-yet.jsonl"}]}


@pytest.fixture
def fetch(tmp_path):
    def run(*documents, python=sys.executable):
        env = [{"name": "HF_ENDPOINT", "value": hub}, {"name": "HF_HUB_OFFLINE", "value": "1"}]
        spec = {"storage": {"root": str(tmp_path), "cache": f"{tmp_path}/it's cache"}, "runtime": {"python": python}}
        (tmp_path / "profile.yaml").write_text(json.dumps({"kind": "SlurmProfile", "spec": spec | {"env": env}}))
        (tmp_path / "work.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        return slurmtune("fetch", tmp_path / "work.yaml", "--profile", tmp_path / "profile.yaml", "-o", "json")

    with serving(hub_handler(REPOSITORIES, {})) as hub:
        yield run


@pytest.mark.slow
def test_every_model_of_a_file_goes_where_jobs_look_and_only_once(fetch, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "the caller's"))
    sweep = sweep_manifest()
    sweep["spec"]["template"] |= DATA
    sweep["spec"]["parameters"] = [
        {"path": "model.source", "values": ["org/a", "org/b"]},
        {"path": "training.seed", "values": [1, 2]},
    ]
    endpoint = endpoint_manifest()
    endpoint["spec"] |= {
        "runs": [],
        "engine": "transformers",
        "model": {"source": "org/served", "adapter": "org/adapter"},
    }
    scratch = run_manifest(task="pretrain", model={"source": "org/random", "fromScratch": True}, **DATA)
    teachers = {"taught": {"source": "org/teacher"}, "later": {"fromRun": "taught"}}
    students = [
        run_manifest(name, task="distill", model={"fromRun": "run"}, distill={"teacher": teacher}, **DATA)
        for name, teacher in teachers.items()
    ]
    done = fetch(sweep, endpoint, scratch, *students)
    assert done.err.count("Fetching the model org/a\n") == 1 and "offline: true" in done.err, done.err
    files = [path for path in Path(done.json["cache"]).glob("hub/*/snapshots/*/*") if path.suffix != ".json"]
    assert sorted((path.parts[-4].rpartition("-")[2], path.name) for path in files) == [
        ("a", "model.safetensors"),
        ("adapter", "adapter_model.safetensors"),
        ("b", "model.safetensors"),
        ("served", "model.safetensors"),
        ("teacher", "model.safetensors"),
    ]


@pytest.mark.slow
def test_mistakes_are_named(fetch):
    for done, words in [
        (fetch(run_manifest(model={"source": "org/none"}, **DATA)), "no model org/none"),
        (fetch(run_manifest(**DATA), python="/bin/false"), "runtime.python"),
        (fetch({"kind": "Secret"}), "FineTuneRun"),
    ]:
        assert done.code == 2 and words in done.err and "Traceback" not in done.err, done.err
