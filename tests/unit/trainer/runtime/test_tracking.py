import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.redact import describe
from slurmtune_trainer.runtime.tracking import async_logger
from slurmtune_trainer.runtime.tracking.to_tensorboard import TensorBoard
from slurmtune_trainer.runtime.tracking.trackers import Trackers, check_trackers
from support.hub import serving
from support.wandb_server import wandb_handler

pytestmark = pytest.mark.slow
QUIET = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# The first attempt crashes after step 5, with a checkpoint at step 3.
JOBS = [
    (1, [(step, {"train/loss": 1 / step}) for step in range(1, 6)]),
    (4, [*((step, {"train/loss": 1 / step}) for step in range(4, 9)), (8, {"holdout/loss": 0.5})]),
    (None, [(8, {"scores/accuracy": 0.75})]),
]
CURVES = {"train/loss": list(range(1, 9)), "holdout/loss": [8], "scores/accuracy": [8]}
JOB = """
import os, pathlib, sys
from slurmtune_trainer.runtime.tracking.trackers import Trackers
run = dict(name="team/first", key="abc", folder=pathlib.Path(sys.argv[1]), config={{"lora": {{"rank": 16}}}})
with Trackers(["tensorboard", "wandb", "mlflow"], **run, first_step={0}, flush_seconds=120) as trackers:
    for step, values in {1}:
        trackers.log(step, values)
os._exit(0)
"""


@pytest.fixture(autouse=True)
def clean_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = ("NETRC", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    for name, value in (QUIET | {name: str(tmp_path / name) for name in folders}).items():
        monkeypatch.setenv(name, value)


def trackers(kinds, folder, **options):
    return Trackers(kinds, name="team/first", key="abc", folder=folder, config={}, **options)


def tensorboard_curves(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [event.step for event in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


def test_three_jobs_make_one_run_in_each_tracker(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "ours")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    wandb_runs = {}
    with serving(wandb_handler(wandb_runs)) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        check_trackers(["tensorboard", "wandb", "mlflow"])
        for job in JOBS:
            command = [sys.executable, "-c", JOB.format(*job), tmp_path]
            done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
            assert "may lack" not in done.stderr

    assert tensorboard_curves(tmp_path) == CURVES

    for log in tmp_path.glob("wandb/run-*/logs/debug-internal.log"):
        assert "ignoring partial history" not in log.read_text()
    [(name, rows)] = wandb_runs.items()
    assert name.startswith("slurmtune/")
    assert {curve: [row["step"] for row in rows if curve in row] for curve in CURVES} == CURVES

    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("ours").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params) == ("team/first", "FINISHED", {"lora.rank": "16"})
    history = {curve: client.get_metric_history(run.info.run_id, curve) for curve in run.data.metrics}
    assert {curve: [point.step for point in points] for curve, points in history.items()} == CURVES


def test_offline_wandb_gets_each_step_once_under_one_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "ours")
    check_trackers(["wandb"])
    runs = {}
    with serving(wandb_handler(runs)) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        for first_step, entries in JOBS:
            with trackers(["wandb"], tmp_path, first_step=first_step, flush_seconds=120) as tracking:
                for entry in entries:
                    tracking.log(*entry)
        assert not runs
        command = [sys.executable, "-m", "wandb", "sync", "--yes", *tmp_path.glob("wandb/offline-run-*")]
        environment = os.environ | {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
        subprocess.run(command, env=environment, check=True, cwd=tmp_path, timeout=120)
    [(name, rows)] = runs.items()
    assert name.startswith("ours/")
    assert {curve: [row["step"] for row in rows if curve in row] for curve in CURVES} == CURVES


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
def test_a_broken_tracker_costs_a_warning(tmp_path, monkeypatch, caplog, method, hangs):
    over = threading.Event()

    def broken(*_, **__):
        over.wait(None if hangs else 0)
        raise OSError("broken")

    monkeypatch.setattr(TensorBoard, method, broken)
    with trackers(["tensorboard"], tmp_path, flush_seconds=0.1 if hangs else 30) as tracking:
        tracking.log(1, {"train/loss": 1.0, "train/norm": float("nan")})
    assert ("Gave up waiting for tensorboard" if hangs else "tensorboard failed") in caplog.text
    over.set()


def test_steps_outlast_an_outage(tmp_path, monkeypatch):
    failed, write = threading.Event(), TensorBoard.write

    def flaky(self, entries):
        if not failed.is_set():
            failed.set()
            raise OSError("down")
        write(self, entries)

    monkeypatch.setattr(TensorBoard, "write", flaky)
    monkeypatch.setattr(async_logger, "SEND_SECONDS", 0.01)
    with trackers(["tensorboard"], tmp_path, first_step=1) as tracking:
        tracking.log(1, {"train/loss": 1.0})
        assert failed.wait(30)
        for step in range(2, 451):
            tracking.log(step, {"train/loss": 1.0})
    assert tensorboard_curves(tmp_path) == {"train/loss": list(range(1, 451))}


def test_a_missing_package_fails_prepare_but_not_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "slurmtune_trainer.runtime.tracking.to_wandb", raising=False)
    with pytest.raises(InputError, match="Install wandb") as caught:
        check_trackers(["wandb"])
    assert caught.value.reason == "PackageMissing"
    with trackers(["wandb", "tensorboard"], tmp_path) as tracking:
        tracking.log(1, {"train/loss": 1.0})
    assert "Going on without wandb" in caplog.text
    assert tensorboard_curves(tmp_path) == {"train/loss": [1]}


def test_wandb_needs_a_key_from_somewhere(tmp_path):
    with pytest.raises(InputError, match="WANDB_API_KEY"):
        check_trackers(["wandb"])
    (tmp_path / "NETRC").write_text(f"machine api.wandb.ai login user password {'0' * 40}")
    check_trackers(["wandb"])


@pytest.mark.parametrize(("uri", "words"), [("", "is not set"), ("gopher://me:hunter2@127.0.0.1", "cannot be used")])
def test_mlflow_needs_a_usable_uri(monkeypatch, uri, words):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(InputError, match=words) as caught:
        check_trackers(["mlflow"])
    assert "hunter2" not in str(caught.value)


def test_an_mlflow_server_that_refuses_fails_prepare_and_one_that_is_down_does_not(monkeypatch, caplog):
    statuses = [401, 503]

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(statuses[0])

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with serving(Server) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        with pytest.raises(InputError, match="refuses"):
            check_trackers(["mlflow"])
        statuses.pop(0)
        check_trackers(["mlflow"])
    assert "does not answer" in caplog.text


def test_quoted_errors_hold_no_secret(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    error = OSError("key hunter2 refused by\nhttps://me:word@host/path?signature=abc")
    assert describe(error) == "key *** refused by https://host/path"
