"""`slurmtune run` with GPUs that are made up. Its ranks are real processes, which meet over gloo."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from slurmtune_api.job_spec import JobSpec
from slurmtune_api.placement import Resources
from slurmtune_cli import machine
from slurmtune_cli.local import ProgressBar
from slurmtune_cli.ranks import run_ranks
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.runtime.reporter import StopSignal
from support.commands import slurmtune
from support.objects import a_run, run_manifest, sweep_manifest

GPU = machine.Gpu("Made-up", None, has_bf16=False, emulated=True)
COMMAND = f"""import signal, sys
from slurmtune_cli import machine, main
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
machine.visible_gpus = lambda: [machine.{GPU!r}] * 2
sys.exit(main.main())"""


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: [GPU] * 2)


@pytest.fixture
def arguments(tmp_path, model, alpaca):
    def write(name="run", steps=30, **changes):
        spec = {"model": {"source": str(model)}, "datasets": [{"source": str(alpaca)}], "resources": {"gpus": 2}}
        spec |= {"training": {"maxSteps": steps, "batchSize": 4}, "evaluation": {"prompts": 0}}
        (tmp_path / "run.yaml").write_text(json.dumps(run_manifest(name, **spec | changes)))
        return ["run", tmp_path / "run.yaml", "--root", tmp_path / "root", "-o", "json"]

    return write


def ranks_of(parent):
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    return [int(pid) for pid in children if b"slurmtune_cli.rank" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def at_step_two(monkeypatch, action):
    real, pending = ProgressBar.show, [action]

    def show(bar, progress):
        real(bar, progress)
        if progress.step == 2 and pending:
            pending.pop()()

    monkeypatch.setattr(ProgressBar, "show", show)


@pytest.mark.parametrize(
    ("found", "wanted", "taken", "said"),
    [
        (0, {"gpus": 2}, (0, None), "Using the CPU, as torch finds no GPU."),
        (2, {"gpus": 0}, (0, None), "Using the CPU, as resources.gpus is 0."),
        (1, {}, (1, None), "Using 1 of 1 GPU: 1 x Made-up."),
        (8, {"gpus": 4, "expertParallel": 2}, (4, 2), "Using 4 of 8 GPUs: 4 x Made-up. resources.gpus asks for 4."),
        (3, {"gpus": 8, "expertParallel": 2}, (3, None), "asks for 8. resources.expertParallel does not divide 3, so"),
    ],
)
def test_it_takes_what_is_asked_for_or_what_there_is(monkeypatch, found, wanted, taken, said):
    monkeypatch.setattr(machine, "visible_gpus", lambda: [GPU] * found)
    hardware, sentence = machine.take(Resources(**wanted))
    assert (hardware.gpus, hardware.expert_parallel) == taken
    assert said in sentence


def test_ranks_see_only_the_first_gpus_that_the_shell_allows(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.first_gpus(2) == "0,1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,1")
    assert machine.first_gpus(2) == "5,3"


@pytest.mark.slow
def test_two_ranks_save_on_ctrl_c_and_their_steps_are_those_of_one(tmp_path, monkeypatch, two_gpus, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "datasets.py").write_text("raise SystemExit('a file of the user was imported')")
    at_step_two(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    stopped = slurmtune(*arguments())
    assert (stopped.code, stopped.json["state"], ranks_of(os.getpid())) == (1, "Suspended", [])
    assert "Using 2 of 2 GPUs" in stopped.err and "train: Step 2 of 30" in stopped.err
    assert stopped.json["plan"]["mesh"]["replicate"] == 2 and stopped.json["gpuHours"] > 0

    resumed, unbroken = (slurmtune(*arguments(name, resources={"gpus": 0})).json for name in ("run", "unbroken"))
    assert f"Resuming from step {stopped.json['progress']['step']}" in Path(resumed["logPath"]).read_text()
    weights = (load_file(f"{status['adapterPath']}/adapter_model.safetensors") for status in (resumed, unbroken))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGHUP), (os.kill, signal.SIGKILL)],
    ids=["Ctrl-C", "SIGTERM", "SIGHUP", "SIGKILL"],
)
def test_the_ranks_save_and_end_however_the_command_is_stopped(tmp_path, arguments, send, number):
    command = [sys.executable, "-c", COMMAND, *arguments(steps=10_000, resources={"gpus": 2, "strategy": "fsdp"})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        next(line for line in process.stderr if b"Step 2 of" in line)
        ranks = [Path(f"/proc/{pid}/cmdline") for pid in ranks_of(process.pid)]
        send(process.pid, number)
        out = process.communicate()[0]
    while any(rank.exists() and rank.read_bytes() for rank in ranks):
        time.sleep(0.1)
    assert len(ranks) == 2 and list(tmp_path.glob("root/*/*/*/checkpoints/step-*/manifest.json"))
    assert number == signal.SIGKILL or json.loads(out)["message"].startswith("Stopped at step")


@pytest.mark.extended
def test_a_rank_that_dies_ends_the_other_and_is_named(monkeypatch, two_gpus, arguments):
    at_step_two(monkeypatch, lambda: os.kill(ranks_of(os.getpid())[1], signal.SIGKILL))
    done = slurmtune(*arguments(steps=10_000))
    assert (done.code, done.json["reason"], done.json["failure"]["rank"]) == (1, "Crashed", 1)
    assert "Rank 1 died of signal 9" in done.err and not ranks_of(os.getpid())


@pytest.mark.extended
def test_ranks_that_run_out_of_memory_go_on_with_a_leaner_layout(tmp_path, two_gpus, arguments):
    (tmp_path / "sitecustomize.py").write_text("from support import ranks; ranks.short_of_memory_in_the_optimizer()")
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2]), os.getenv("PYTHONPATH", "")])
    done = slurmtune(*arguments(steps=3, method="full", env=[{"name": "PYTHONPATH", "value": paths}]))
    assert (done.code, done.json["plan"]["strategy"]) == (0, "fsdp"), done.err
    assert "Out of GPU memory. The next attempt uses" in done.err and done.json["scores"]
    entries = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("root/*/*/jobs/*"))]
    assert [(entry["stage"], entry["gpus"]) for entry in entries] == [
        ("prepare", 0),
        ("train", 2),
        ("train", 2),
        ("evaluate", 1),
    ]


@pytest.mark.extended
def test_a_sweeps_budget_stops_its_ranks(tmp_path, monkeypatch, model, alpaca, two_gpus):
    template = {"model": {"source": str(model)}, "datasets": [{"source": str(alpaca)}]}
    sweep = sweep_manifest(template=template | {"training": {"maxSteps": 10**6}}, budget={"gpuHours": 0.012})
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    status = slurmtune("run", tmp_path / "sweep.yaml", "--root", tmp_path / "root", "-o", "json").json
    assert (status["state"], status["reason"], len(status["leaderboard"])) == ("Suspended", "BudgetSpent", 1)
    assert status["gpuHours"] > 0 and list(tmp_path.glob("root/*/*/*/checkpoints/step-*/manifest.json"))


@pytest.mark.extended
def test_finish_scores_what_two_ranks_had_saved(monkeypatch, two_gpus, arguments):
    at_step_two(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    stopped = slurmtune(*arguments(steps=10_000)).json
    finished = slurmtune(*arguments(steps=10_000, finish=True)).json
    assert (finished["reason"], finished["finishedStep"]) == ("FinishedEarly", stopped["progress"]["step"])
    assert finished["scores"] and finished["fingerprint"] in finished["adapterPath"]
    assert finished["fingerprint"] != stopped["fingerprint"]


@pytest.mark.slow
def test_ranks_that_say_nothing_are_ended(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    places = dict.fromkeys(("directory", "scratch", "cache"), str(tmp_path))
    spec = JobSpec(job="j", stage="train", recipe=a_run().spec, gpus=2, ranks=2, hang_timeout_seconds=1, **places)
    with pytest.raises(StageError, match="No rank has made progress"):
        run_ranks(spec, print, StopSignal(), math.inf, tmp_path / "log")
    assert not ranks_of(os.getpid())
