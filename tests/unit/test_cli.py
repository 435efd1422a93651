import json
import os
import re
import signal
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from slurmtune_cli.manifest import ManifestError, read_run
from support.hub import COMMIT, hub_handler
from support.objects import run_manifest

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
    return read_run(tmp_path / "run.yaml")


def command(tmp_path, **spec):
    (tmp_path / "run.yaml").write_text(json.dumps(run_manifest(**spec)))
    return [SLURMTUNE, "run", tmp_path / "run.yaml", "--root", tmp_path / "root", "-o", "json"]


def run(tmp_path, environment=None, **spec):
    done = subprocess.run(command(tmp_path, **spec), capture_output=True, text=True, env=environment)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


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
        (f"{MANIFEST}---\n{MANIFEST}", "it holds 2"),
        ("", "it holds 0"),
    ],
)
def test_a_wrong_manifest_names_the_place(tmp_path, content, words):
    with pytest.raises(ManifestError, match=re.escape(words)):
        read(tmp_path, content)


def test_ctrl_c_saves_and_the_same_command_goes_on(tmp_path, model, xlam):
    spec = {
        "model": {"source": str(model)},
        "datasets": [{"source": str(xlam)}],
        "training": {"maxSteps": 150, "batchSize": 2, "learningRate": 1e-2},
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(command(tmp_path, **spec), **streams, **interruptible) as first:
        next(line for line in first.stderr if "Step 2 of 150" in line)
        first.send_signal(signal.SIGINT)
        stopped = json.loads(first.communicate()[0])
    assert (first.returncode, stopped["state"]) == (1, "Suspended")

    code, status = run(tmp_path, **spec)
    assert (code, status["state"], status["progress"]["step"]) == (0, "Succeeded", 150)
    assert f"Resuming from step {stopped['progress']['step']}" in Path(status["logPath"]).read_text()
    assert status["accuracy"] == status["scores"]["tuned"]["accuracy"] > status["scores"]["base"]["accuracy"]
    assert "validCalls" in status["scores"]["tuned"]


def test_a_missing_file_is_wrong_input(tmp_path, model):
    code, status = run(tmp_path, model={"source": str(model)}, datasets=[{"source": "gone.jsonl"}])
    assert (code, status["reason"], status["failure"]["stage"]) == (2, "DatasetNotFound", "prepare")
    assert str(tmp_path / "gone.jsonl") in status["message"]


@pytest.fixture
def hub(tmp_path, model, xlam):
    """The environment in which the Hub's clients talk to a stand-in."""
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    rows = {"train.jsonl": xlam.read_bytes(), "test.jsonl": b'{"instruction": "a", "output": "b"}'}
    handler = hub_handler({"org/model": files, "org/gated": files, "org/rows": rows}, {"org/gated": "hf_open"})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        yield others | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        server.shutdown()


def test_a_gated_model_and_data_come_from_the_hub(tmp_path, hub):
    sources = {"model": {"source": "org/gated"}, "datasets": [{"source": "org/rows", "split": "train[:10]"}]}
    code, status = run(
        tmp_path, hub, **sources, env=[{"name": "HF_TOKEN", "value": "hf_open"}], evaluation={"prompts": 0}
    )
    assert (code, status["data"]["rows"]) == (0, 10)
    config = json.loads(Path(status["adapterPath"], "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/gated", COMMIT)


@pytest.mark.parametrize(
    ("model_spec", "dataset", "reason", "words"),
    [
        ({"source": "org/gated"}, {}, "ModelGated", "HF_TOKEN"),
        ({"source": "org/typo"}, {}, "ModelNotFound", "org/typo"),
        ({"source": "org/model", "revision": "v9"}, {}, "ModelNotFound", "no such revision"),
        ({"source": "org/model"}, {"source": "org/typo"}, "DatasetNotFound", "org/typo"),
        ({"source": "org/model"}, {"split": "dev"}, "InvalidDataset", "It has train, test"),
        ({"source": "org/model"}, {"config": "large"}, "InvalidDataset", "large"),
    ],
)
def test_what_the_hub_refuses_is_explained(tmp_path, hub, model_spec, dataset, reason, words):
    code, status = run(tmp_path, hub, model=model_spec, datasets=[{"source": "org/rows"} | dataset])
    assert (code, status["reason"]) == (2, reason)
    assert words in status["message"]
