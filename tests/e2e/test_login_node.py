"""From the wheel to results, as an unprivileged user of a Slurm cluster that has no Kubernetes and no slurmrestd."""

import json
from pathlib import Path

import pytest

from localcluster import machine
from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, OTHER_USER
from support.bench import PATIENCE_SECONDS
from support.endpoints import KEY, client_of
from support.objects import endpoint_manifest, run_manifest, sweep_manifest
from support.tiny import assert_same_weights

BRIEF = {"maxSteps": 8, "batchSize": 2, "learningRate": 1e-2}


def spec_of(**changes):
    least = {"model": {"source": "./model"}, "datasets": [{"source": "./alpaca.jsonl"}], "data": {"holdoutRows": 0}}
    return least | {"training": BRIEF} | changes


def slowed(user, name):
    """A folder of switches, with `slow` on, and the variables that make a run obey them."""
    (switches := user.home / "switches" / name).mkdir(parents=True)
    switches.chmod(0o777)
    (switches / "slow").touch()
    variables = {"PYTHONPATH": str(user.home / "faults"), "FAULTS": str(switches)}
    return switches, [{"name": key, "value": value} for key, value in variables.items()]


def chain(user, prefix, **changes):
    switches, env = slowed(user, prefix)
    sft = spec_of(training=BRIEF | {"maxSteps": 60}, scheduling={"qos": "low"}, env=env, retries=0) | changes
    dpo = spec_of(task="dpo", model={"fromRun": f"{prefix}-sft"}, datasets=[{"source": "./pairs.jsonl"}]) | changes
    return switches, [run_manifest(f"{prefix}-sft", **sft), run_manifest(f"{prefix}-dpo", **dpo)]


def submit_and_log_out(user, switches, *documents):
    """Preempts the slowed run once. Returns the statuses that the controller's jobs left, with no command's help."""
    assert (done := user("submit", "--detach", user.write("work.yaml", *documents))).code == 0, done.err
    assert not user.processes()
    wait_until((switches / "pid-0").exists, 2 * PATIENCE_SECONDS, lambda: f"a step: {user.queue()}")
    (node,) = {
        line.split()[1][:5] for line in user.slurm("squeue", "-h", "-o%j %N").splitlines() if "-sft_train" in line
    }
    rival = ["--qos=high", f"--nodelist={node}", "--gres=gpu:8", "--output=/dev/null", "--wrap=true"]
    user.slurm("sbatch", *rival, user=JOB_USER, cwd="/")
    wait_until(lambda: any("-sft_train-2" in line for line in user.queue()), 2 * PATIENCE_SECONDS, user.queue)
    (switches / "slow").unlink()
    user.wait_for_an_empty_queue(1500)
    assert not user.processes()
    return user.statuses()


def assert_chained(statuses, prefix):
    sft, dpo = statuses[f"{prefix}-sft"], statuses[f"{prefix}-dpo"]
    assert (sft["state"], dpo["state"]) == ("Succeeded", "Succeeded"), (sft["message"], dpo["message"])
    assert [job["outcome"] for job in sft["jobs"] if job["stage"] == "train"] == ["Preempted", "Completed"]
    recipe = json.loads(Path(dpo["adapterPath"]).with_name("recipe.json").read_text())
    assert recipe["start"]["adapter"] == sft["adapterPath"]


def test_a_chain_outlasts_a_preemption_with_nobody_logged_in(user):
    switches, runs = chain(user, "small")
    assert_chained(statuses := submit_and_log_out(user, switches, *runs), "small")
    assert {one["state"] for one in user("list", "-o", "json").json} == {"Succeeded"}
    assert "Step 60/60" in user("logs", "--all", "small-sft").out
    assert user("pull", "small-dpo").code == 0
    assert_same_weights(user.home / "small-dpo", statuses["small-dpo"]["adapterPath"], exactly=True)
    again = user("submit", "work.yaml")
    assert (again.code, again.err.count("unchanged"), user.queue()) == (0, 2, [])


@pytest.mark.extended
@pytest.mark.timeout(2400)
def test_a_sweep_across_two_qos_and_a_chain_end_with_nobody_logged_in(user):
    scored = {"data": {"holdoutRows": 4}, "evaluation": {"maxNewTokens": 4}}
    switches, runs = chain(user, "whole", **scored)
    shares = {"qos": {"high": 0.5, "normal": 0.5}, "maxParallel": 2, "budget": {"gpuHours": 5}}
    sweep = sweep_manifest([1e-7, 1e-6, 1e-2], spec_of(**scored), "rates", **shares)
    assert_chained(statuses := submit_and_log_out(user, switches, sweep, *runs), "whole")
    status = statuses["rates"]
    assert (status["state"], status["best"], status["runs"]["succeeded"]) == ("Succeeded", "rates-lr-0.01", 3)
    jobs = [
        line.split("|") for line in user.slurm("sacct", "-aXnP", "-S", "now-1day", "-o", "JobName,QOS").splitlines()
    ]
    assert {qos for name, qos in jobs if name.startswith("default_rates") and "_train" in name} == {"high", "normal"}

    assert "rates-lr-1e-07" in user("status", "rates").out
    for name in ("rates", "whole-dpo"):
        assert "<svg" in Path(user("report", name).out.strip()).read_text()
    assert "Use slurmtune suspend fts/rates" in user("suspend", "rates-lr-0.01").err
    assert user("delete", "rates").code == 0
    assert not [name for name in user.statuses() if name.startswith("rates")]
    assert user("gc", "--delete", "--results", "rates-lr-1e-07").code == 0
    assert not [*user.root.glob("default/rates-lr-1e-07/*/adapter")]


@pytest.mark.extended
def test_a_run_is_suspended_resumed_finished_and_served(user):
    switches, env = slowed(user, "daily")
    env.append({"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "token"}}})
    file = user.write("daily.yaml", run_manifest("daily", **spec_of(training=BRIEF | {"maxSteps": 3000}, env=env)))
    assert "needs TOKEN" in user("submit", file).err
    assert user("submit", "--detach", file, TOKEN="a token of mine").code == 0
    wait_until((switches / "pid-0").exists, 2 * PATIENCE_SECONDS, user.queue)
    assert b"TOKEN=a token of mine" in Path(f"/proc/{wait_until((switches / 'pid-0').read_text)}/environ").read_bytes()

    user.slurm("scancel", *(line.split()[0] for line in user.queue() if "slurmtune-controller" in line))
    assert "was cancelled" in user("list").err
    assert user("suspend", "daily").code == 0
    user.wait_for_an_empty_queue()
    assert user.statuses()["daily"]["state"] == "Suspended"
    (switches / "pid-0").unlink()
    assert user("resume", "daily").code == 0
    wait_until((switches / "pid-0").exists, 2 * PATIENCE_SECONDS, user.queue)
    assert user("finish", "daily").code == 0
    assert user("logs", "--follow", "daily").code == 0
    waited = user.shell("python", "-c", "import slurmtune; print(slurmtune.get('daily').wait().reason)")
    assert waited.out == "FinishedEarly\n", waited.err

    file = user.write("serve.yaml", endpoint_manifest("served", runs=["daily"], engine="transformers"))
    served = user("submit", file, SLURMTUNE_API_KEY=KEY)
    status = user("status", "served", "-o", "json").json
    assert status["tunnel"] in served.out and f"8000:{status['address']} {JOB_USER}@" in status["tunnel"]
    assert "daily" in [one.id for one in client_of(status["address"]).models.list()]
    assert KEY not in machine.run("ps", "-eww", "-o", "args") + served.out + served.err
    store = next(user.root.glob(".slurmtune-*"))
    with pytest.raises(machine.ClusterError, match="Permission denied"):
        machine.run("ls", store / "secrets", user=OTHER_USER)
    assert user("delete", "served", "daily").code == 0
    user.wait_for_an_empty_queue()


@pytest.mark.extended
def test_doctor_passes_and_finds_a_python_that_the_nodes_lack(user):
    done = user("doctor", "--no-hub", "-o", "json")
    results = {check["name"]: check["result"] for check in done.json["checks"]}
    assert (done.code, results["controller"], results["all-reduce"]) == (0, "ok", "ok"), done.out
    assert "skipped" not in results.values()
    whole = user.profile.read_text()
    profile = json.loads(whole)
    profile["spec"]["controller"] = {"python": "/nowhere/python"}
    user.profile.write_text(json.dumps(profile))
    done = user("doctor", "--no-hub")
    user.profile.write_text(whole)
    assert (done.code, "cannot run /nowhere/python" in done.out) == (1, True), done.out
