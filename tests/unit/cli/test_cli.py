import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
from huggingface_hub import constants

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Dataset
from slurmtune_cli.local import ProgressBar
from slurmtune_cli.manifest import ManifestError, read_runs
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.sources.dataset import examples_of
from slurmtune_trainer.hub.client import download_model
from slurmtune_trainer.planning.plan import storage_of
from support.commands import slurmtune
from support.hub import COMMIT, hub_handler, pointing_at, rate_limited, serving
from support.objects import run_manifest, sweep_manifest
from support.stages import Stages
from support.tiny import make_model, write_jsonl

pytestmark = pytest.mark.slow
SLURMTUNE = Path(sys.executable).with_name("slurmtune")
MANIFEST = """\
apiVersion: slurmtune.dev/v1alpha1
kind: FineTuneRun
metadata: {name: first}
spec:
  model: {source: org/model}
  datasets: [{source: data/train.jsonl}]
  training: {learningRate: 2e-5}
"""


def read(tmp_path, content):
    (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_runs(tmp_path / "run.yaml")[0]


def command(tmp_path, **spec):
    (tmp_path / "run.yaml").write_text(json.dumps(run_manifest(**spec)))
    return [SLURMTUNE, "run", tmp_path / "run.yaml", "--root", tmp_path / "root", "-o", "json"]


def run(tmp_path, **spec):
    done = slurmtune(*command(tmp_path, **spec)[1:])
    return done.code, done.json


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        f"---\nkind: SlurmProfile\n---\n{MANIFEST}  lora:\nstatus: {{state: Failed}}\n---\n",
    ],
    ids=["clean", "Windows", "PowerShell", "among others, with an empty key"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    spec = read(tmp_path, content).spec
    assert (spec.training.learning_rate, spec.model.source) == (2e-5, "org/model")
    assert spec.datasets[0].source == str(tmp_path / "data/train.jsonl")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (MANIFEST.replace("learningRate", "learning_rate"), "spec.training.learning_rate: unknown field"),
        (MANIFEST.replace("2e-5", "fast"), "spec.training.learningRate: Input should be a valid number"),
        (MANIFEST.replace("first", "../up"), "metadata.name: must be a Kubernetes name"),
        (MANIFEST.replace("  model", "\tmodel"), "line 5"),
        (f"{MANIFEST}---\n{MANIFEST}", "no two of one name"),
        (MANIFEST.replace("source: org/model", "fromRun: first"), "in a circle"),
        ("", "must hold a document"),
    ],
)
def test_a_wrong_manifest_names_the_place(tmp_path, content, words):
    with pytest.raises(ManifestError, match=re.escape(words)):
        read(tmp_path, content)


def test_ctrl_c_saves_and_the_same_command_goes_on(tmp_path, model, xlam):
    spec = {
        "model": {"source": str(model)},
        "datasets": [{"source": str(xlam)}],
        "training": {"maxSteps": 60, "batchSize": 2, "learningRate": 1e-2},
        "evaluation": {"prompts": 2, "maxNewTokens": 4},
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(command(tmp_path, **spec), **streams, **interruptible) as first:
        next(line for line in first.stderr if "Step 2 of 60" in line)
        first.send_signal(signal.SIGINT)
        stopped = json.loads(first.communicate()[0])
    assert (first.returncode, stopped["state"]) == (1, "Suspended")

    code, status = run(tmp_path, **spec)
    assert (code, status["state"], status["progress"]["step"]) == (0, "Succeeded", 60)
    assert f"Resuming from step {stopped['progress']['step']}" in Path(status["logPath"]).read_text()
    assert status["accuracy"] == status["scores"]["tuned"]["accuracy"] > status["scores"]["base"]["accuracy"]
    assert "validCalls" in status["scores"]["tuned"]


@pytest.mark.extended
def test_a_run_saves_when_its_terminal_closes(tmp_path, model, xlam):
    training = {"maxSteps": 10_000, "batchSize": 2}
    arguments = command(tmp_path, model={"source": str(model)}, datasets=[{"source": str(xlam)}], training=training)
    window, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    own_terminal = ["env", "--default-signal=HUP", "TERM=xterm", "COLUMNS=200", "setsid", "--ctty"]
    with subprocess.Popen([*own_terminal, *arguments], **streams) as process:
        os.close(terminal)
        shown = b""
        while b"Step " not in shown:
            shown += os.read(window, 4096)
        os.close(window)  # the kernel sends SIGHUP, and writes fail from now on
    assert process.returncode == 1
    assert list(tmp_path.glob("root/*/*/*/checkpoints/step-*/manifest.json"))
    (entry,) = tmp_path.glob("root/*/*/jobs/*-train.json")
    assert json.loads(entry.read_text())["exitCode"] == Exit.STOPPED


@pytest.mark.parametrize(
    ("stage", "inherited", "state"),
    [("prepare", signal.SIG_DFL, "Suspended"), ("train", signal.SIG_IGN, "Succeeded")],
    ids=["before training", "under nohup"],
)
def test_sighup_stops_any_stage_unless_it_is_ignored(tmp_path, monkeypatch, model, alpaca, stage, inherited, state):
    monkeypatch.setattr(ProgressBar, "show", lambda bar, _: bar._stage == stage and signal.raise_signal(signal.SIGHUP))
    quick = {"training": {"maxSteps": 3, "batchSize": 2}, "data": {"holdoutRows": 0}}
    previous = signal.signal(signal.SIGHUP, inherited)
    try:
        _, status = run(tmp_path, model={"source": str(model)}, datasets=[{"source": str(alpaca)}], **quick)
    finally:
        restored = signal.signal(signal.SIGHUP, previous)
    assert (status["state"], restored) == (state, inherited)


def test_terminal_escapes_in_data_are_shown_as_text(tmp_path, model):
    escape, shown = "\x1b[2J\x9b\u202e", r"\x1b[2J\x9b\u202e"
    (folder := tmp_path / "data").mkdir()
    (folder / f"{escape}.md").touch()
    write_jsonl(folder / "rows.jsonl", [{f"q{escape}": "a", "r": "b"}])
    file = command(tmp_path, model={"source": str(model)}, datasets=[{"source": str(folder)}])[2]
    refusals = [slurmtune("convert", folder), slurmtune("run", file, "--root", tmp_path / "root")]
    assert all(f"{shown}.md" in done.err and f"columns q{shown}" in done.err for done in refusals)
    write_jsonl(folder / "rows.jsonl", [{"prompt": f"Zürich{escape}", "completion": "b"}])
    preview = slurmtune("plan", file, "--show", 1)
    assert f"Zürich{shown}" in preview.out
    (log,) = tmp_path.glob("root/*/*/logs/*")
    printed = "".join(done.out + done.err for done in [*refusals, preview]) + log.read_text()
    assert not set(printed) & set("\x1b\x9b\u202e")


def test_a_missing_file_is_wrong_input(tmp_path, model):
    code, status = run(tmp_path, model={"source": str(model)}, datasets=[{"source": "gone.jsonl"}])
    assert (code, status["reason"], status["failure"]["stage"]) == (2, "DatasetNotFound", "prepare")
    assert str(tmp_path / "gone.jsonl") in status["message"]


def test_a_file_of_two_runs_trains_the_parent_first_and_a_failed_gate_exits_1(tmp_path, model, alpaca, pairs):
    quick = {"training": {"maxSteps": 2, "batchSize": 2}, "evaluation": {"prompts": 0}}
    first = run_manifest("first", model={"source": str(model)}, datasets=[{"source": str(alpaca)}], **quick)
    second = run_manifest("second", task="dpo", model={"fromRun": "first"}, datasets=[{"source": str(pairs)}], **quick)
    second["spec"]["evaluation"] = {"prompts": 0, "gate": [{"metric": "loss", "max": 0.01}]}
    (file := tmp_path / "runs.yaml").write_text(f"{json.dumps(second)}\n---\n{json.dumps(first)}")
    options = ["--root", tmp_path / "root", "-o", "json"]
    assert slurmtune("run", file, "--name", "second", *options).json["reason"] == "ParentNotFound"
    assert list(slurmtune("plan", file, "-o", "json").json) == ["first", "second"]

    done = slurmtune("run", file, *options)
    outcomes = {name: (status["state"], status.get("reason")) for name, status in done.json.items()}
    assert (done.code, outcomes) == (1, {"first": ("Succeeded", None), "second": ("Failed", "GateFailed")})
    assert "Failed the gate" in Path(done.json["second"]["reportPath"]).read_text()


@pytest.mark.extended
def test_a_teacher_is_planned_and_trained_before_its_student_and_a_sweep_ranks_by_distance(tmp_path, model, alpaca):
    same = {"model": {"source": str(model)}, "datasets": [{"source": str(alpaca)}], "evaluation": {"prompts": 0}}
    same["training"] = {"maxSteps": 3, "batchSize": 4, "learningRate": 3e-3}
    student = same | {"task": "distill", "distill": {"teacher": {"fromRun": "teacher"}, "onPolicy": False}}
    parameters = [{"path": "training.learningRate", "values": [1e-6, 1e-3]}]
    documents = run_manifest("student", **student), run_manifest("teacher", **same)
    documents += (sweep_manifest(name="rates", template=student, parameters=parameters),)
    (file := tmp_path / "runs.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    assert list(slurmtune("plan", file, "-o", "json").json) == ["teacher", "student"]
    options = ["--root", tmp_path / "root", "-o", "json"]
    scores = slurmtune("run", file, *options).json["student"]["scores"]
    assert scores["tuned"]["teacher.kl"] < scores["base"]["teacher.kl"]
    sweep = slurmtune("run", file, "--name", "rates", *options).json
    assert sweep["best"] == "rates-lr-0.001" and sweep["leaderboard"][0]["objective"] < scores["base"]["teacher.kl"]


def test_a_teacher_from_the_hub_is_pinned_and_its_download_is_planned(tmp_path, hub, alpaca):
    student = make_model(tmp_path / "student", seed=1)
    stages = Stages(tmp_path, student, alpaca, task="distill", distill={"teacher": {"source": "org/model"}})
    with pointing_at(hub):
        stages.run("prepare")
        prepared, spec = stages.workspace.load_prepared(), stages.job_spec("prepare")
    assert prepared.teacher_weights.commit == COMMIT
    alone = storage_of(prepared.model_copy(update={"teacher": None}), spec)
    assert storage_of(prepared, spec).cache - alone.cache == prepared.teacher.shape.size_bytes


@pytest.fixture
def hub(model, xlam):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    rows = {"train.jsonl": xlam.read_bytes(), "test.jsonl": b'{"instruction": "a", "output": "b"}'}
    return hub_handler({"org/model": files, "org/gated": files, "org/rows": rows}, {"org/gated": "hf_open"})


@pytest.mark.extended
def test_a_gated_model_and_data_come_from_the_hub(tmp_path, hub):
    sources = {"model": {"source": "org/gated"}, "datasets": [{"source": "org/rows", "split": "train[:10]"}]}
    settings = {"env": [{"name": "HF_TOKEN", "value": "hf_open"}], "evaluation": {"prompts": 0}}
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    with serving(hub) as url:
        environment = others | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf")}
        status = json.loads(subprocess.check_output(command(tmp_path, **sources, **settings), env=environment))
    assert status["data"]["rows"] == 10
    config = json.loads(Path(status["adapterPath"], "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/gated", COMMIT)


def test_a_plan_downloads_no_weights(tmp_path, hub, xlam):
    with pointing_at(hub):
        assert slurmtune("plan", command(tmp_path, datasets=[{"source": str(xlam)}])[2]).code == 0
        fetched = {path.name for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/*")}
    assert ("config.json" in fetched, "model.safetensors" in fetched) == (True, False)


@pytest.mark.parametrize(
    ("model_spec", "dataset", "reason", "words"),
    [
        ({"source": "org/gated"}, {}, "ModelGated", "HF_TOKEN"),
        ({"source": "org/typo"}, {}, "ModelNotFound", "org/typo"),
        ({"source": "org/model", "revision": "v9"}, {}, "ModelNotFound", "no such revision"),
        ({"source": "org/model"}, {"source": "org/typo"}, "DatasetNotFound", "org/typo"),
        ({"source": "org/model"}, {"revision": "v9"}, "DatasetNotFound", "no such revision"),
        ({"source": "org/model"}, {"split": "dev"}, "InvalidDataset", "It has train, test"),
        ({"source": "org/model"}, {"config": "large"}, "InvalidDataset", "large"),
    ],
)
def test_what_the_hub_refuses_is_explained(tmp_path, hub, model_spec, dataset, reason, words):
    with pointing_at(hub), patch.multiple(datasets.config, HF_ENDPOINT=constants.ENDPOINT, HF_DATASETS_CACHE=tmp_path):
        code, status = run(tmp_path, model=model_spec, datasets=[{"source": "org/rows"} | dataset])
    assert (code, status["reason"]) == (2, reason)
    assert words in status["message"]


def test_a_relative_path_that_a_cluster_takes_for_a_hub_id_names_submit(tmp_path, hub):
    with (
        pointing_at(hub),
        patch.multiple(datasets.config, HF_ENDPOINT=constants.ENDPOINT, HF_DATASETS_CACHE=tmp_path),
        pytest.raises(InputError, match=r"looks like a relative path.*slurmtune submit.*slurmtune push"),
    ):
        list(examples_of(Dataset(source="data/train.jsonl")))


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.mark.parametrize("kind", ["model", "rows"])
def test_the_hubs_rate_limit_is_waited_out_at_whichever_request_it_begins(tmp_path, waits, kind):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: [{split: train, path: chosen.txt}]\n---\n"
    hub = hub_handler({"org/both": {"README.md": card, "chosen.txt": b"right", "train.txt": b"wrong"}}, {})

    def is_limited():
        return next(requests) >= allowed and not waits

    for allowed in count():
        requests = count()
        waits.clear()
        with (
            pointing_at(rate_limited(hub, is_limited, {"RateLimit": '"api";r=0;t=240'})),
            patch.multiple(datasets.config, HF_ENDPOINT=constants.ENDPOINT, HF_DATASETS_CACHE=tmp_path / str(allowed)),
        ):
            if kind == "model":
                assert (download_model("org/both", None, ["*.txt"]) / "chosen.txt").read_text() == "right"
            else:
                assert [row.text for _, row in examples_of(Dataset(source="org/both"))] == ["right"]
        if next(requests) <= allowed:
            break
        assert set(waits) == {241}, allowed
    assert allowed > 3


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"RateLimit": '"api";r=0;t=240'}, [241] * 5),
        ({"Retry-After": "7"}, [8] * 5),
        ({}, [61] * 5),
        ({"RateLimit": '"api";r=0;t=86400'}, []),
    ],
)
def test_a_rate_limit_that_lasts_suggests_a_token(tmp_path, hub, waits, headers, expected):
    with pointing_at(rate_limited(hub, lambda: True, headers)):
        done = slurmtune(*command(tmp_path, model={"source": "org/model"})[1:])
    assert (done.code, done.json["reason"], waits) == (1, "HubUnreachable", expected)
    assert done.err.count("HF_TOKEN") == len(expected) + 1 and "rate limit" in done.json["message"]
