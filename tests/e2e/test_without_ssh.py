"""A team's whole day, with kubectl, Helm and the command line, on the managed runtime."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER, KUBERNETES_BIN, PROJECT, run
from support.bench import Run
from support.objects import endpoint_manifest, sweep_manifest
from support.prometheus import Prometheus
from support.tiny import assert_same_weights

OFFLINE = {"name": "HF_HUB_OFFLINE", "value": "1"}
# There is no kubelet. This runs what `kubectl exec` is given, as root, as the login Pod would.
KUBECTL = """#!/bin/sh
[ "$1" = exec ] || exec {real} "$@"
while [ "$1" != -- ]; do shift; done; shift; exec "$@"
"""


def offline(bench):
    return [*bench.cluster.profile()["spec"]["env"], OFFLINE]


@pytest.mark.xdist_group("patient")
@pytest.mark.extended
def test_doctor_push_helm_follow_and_pull(bench, alpaca, tmp_path):
    managed = {"cuda": "cpu"} | ({"torchWheels": links} if (links := os.getenv("PIP_FIND_LINKS")) else {})
    profile = bench.profile("managed", runtime={"managed": managed}, env=offline(bench))
    data = shutil.copy(alpaca, tmp_path / 'my "$(touch hacked)" rows\'.jsonl')
    pushed = bench.cli("push", data, "-o", "json").json
    assert (Path(pushed["path"]).read_bytes(), Path(pushed["path"]).owner()) == (alpaca.read_bytes(), JOB_USER)
    assert bench.cli("push", data).out == f"{pushed['path']}\n"

    spec = {
        "profile": profile,
        "model": {"source": str(bench.storage / "model")},
        "datasets": [{"source": pushed["path"]}],
    }
    spec |= {"training": {"maxSteps": 600, "batchSize": 2, "learningRate": 2e-3}, "evaluation": {"prompts": 2}}
    release = ["upgrade", "--install", "runs", PROJECT / "charts/finetune-run"]
    with closing(Prometheus(bench.cluster, tmp_path)) as prometheus, ThreadPoolExecutor() as pool:
        doctor = pool.submit(bench.cli, "doctor", "--profile", profile, "--no-hub")  # both need the environment
        bench.cluster.kubernetes.helm(*release, values={"runs": {"day": spec}})
        for idle in (sweep_manifest(suspend=True), endpoint_manifest()):  # for their panels
            bench.cluster.apply(idle)
        logs, watched = pool.submit(bench.cli, "logs", "day", "-f"), bench.cli("status", "day", "--watch")
        assert (doctor.result().code, watched.code, logs.result().code) == (0, 0, 0), (doctor.result(), watched)
        day = Run(bench, "day", "default")
        status = day.succeeds()
        check_dashboard(prometheus)

    assert re.search(r"ok +all-reduce +2 ranks on 2 nodes", doctor.result().out)
    assert re.search(r"Succeeded.*600/600.*█.*\baccuracy +\d", watched.out, re.DOTALL)
    assert logs.result().out == day.logs() == bench.cli("logs", "day", "--all").out
    environments = bench.storage / f"runs/.cache-{JOB_USER}/environments"
    assert len(list(environments.glob("*-*"))) == 1
    built = [
        log for log in bench.storage.glob("runs/default/*/logs/*") if "Building the environment" in log.read_text()
    ]
    assert len(built) == 1

    assert bench.cli("pull", "day", cwd=tmp_path).code == bench.cli("report", "day", cwd=tmp_path).code == 0
    assert_same_weights(tmp_path / "day", status["adapterPath"], exactly=True)
    assert (tmp_path / "day.html").read_bytes() == Path(status["reportPath"]).read_bytes()
    assert "there already" in bench.cli("pull", "day", cwd=tmp_path).err
    weights = Path(status["adapterPath"], "adapter_model.safetensors")
    weights.write_text("cut")
    assert f"{weights.name} has 3 bytes" in bench.cli("pull", "day", "--to=again", cwd=tmp_path).err
    weights.write_bytes((tmp_path / "day" / weights.name).read_bytes())

    bench.cluster.kubernetes.helm(*release, values={"runs": {"day": spec}})
    assert bench.kubectl("diff", "--filename=-", input=bench.cluster.kubernetes.helm("get", "manifest", "runs")) == ""
    assert (day.get()["metadata"]["generation"], day.get()["status"]) == (1, status)
    assert bench.cli("rerun", "day").code == 0
    again = bench.cli("status", "day", "-w", "-o", "json").json
    assert [job["stage"] for job in again["jobs"]] == ["prepare", "train", "evaluate", "prepare"]
    bench.cluster.kubernetes.helm("uninstall", "runs")


def check_dashboard(prometheus):
    wait_until(lambda: prometheus.query('slurmtune_runs{state="Succeeded"} > 0'))
    for panel in json.loads((PROJECT / "charts/slurmtune/files/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = re.sub(r"\$__range|\$__rate_interval", "30m", target["expr"]).replace("$namespace", ".*")
            needs_nvml = panel["title"] in ("GPU utilisation", "Power")
            assert bool(prometheus.query(f"last_over_time(({query})[30m:1s])")) != needs_nvml, panel["title"]
    assert prometheus.query("sum(increase(slurmtune_gpu_hours_total[30m]))")[0] > 0


def test_doctor_names_what_is_wrong_and_the_fix(bench):
    slurm, (tenant,) = (bench.cluster.profile()["spec"][part] for part in ("slurm", "tenants"))
    bench.secret("another-key", key="x" * 32)
    no_index = [*offline(bench), {"name": "PIP_NO_INDEX", "value": "1"}]
    cases = {
        "url": ({"slurm": slurm | {"url": f"http://127.0.0.1:{bench.cluster.ports['health']}"}}, "rest.enabled"),
        "token": ({"slurm": slurm | {"jwtKeySecretRef": slurm["jwtKeySecretRef"] | {"name": "another-key"}}}, "Secret"),
        "user": ({"tenants": [tenant | {"namespace": "elsewhere"}]}, "Ask its admin"),
        "account": ({"tenants": [tenant | {"account": "unknown"}]}, "user and account"),
        "partition": ({"scheduling": {"partitions": ["unknown"]}}, "scheduling.partitions"),
        "storage": ({"storage": {"root": "/usr/runs"}}, "write access"),
        "runtime": ({"runtime": {}, "env": no_index}, "index or proxy"),
        "gpus": ({"gpus": {"emulated": False}, "env": offline(bench), "access": None}, "CUDA build"),
    }

    def diagnosis(name):
        profile = bench.cluster.profile(f"wrong-{name}", **cases[name][0])
        profile["spec"] = {key: value for key, value in profile["spec"].items() if value is not None}
        bench.cluster.apply(profile)
        done = bench.cli("doctor", "--profile", f"wrong-{name}", "-o", "json")
        assert done.code == 1
        return {check["name"]: check["detail"] for check in done.json["checks"] if check["result"] == "failed"}

    with ThreadPoolExecutor(len(cases)) as pool:
        for name, failed in zip(cases, pool.map(diagnosis, cases), strict=True):
            assert failed.keys() == ({name, "hub", "access"} if name == "gpus" else {name}), failed
            assert cases[name][1] in failed[name]
    assert not list(bench.storage.glob("runs/*/environments/*-*/tmp"))
    wait_until(lambda: not bench.kubectl("get", "ftr"))


@pytest.mark.extended
def test_gc_through_a_pod_spares_what_a_suspended_run_needs(bench, tmp_path):
    (tmp_path / "kubectl").write_text(KUBECTL.format(real=KUBERNETES_BIN / "kubectl"))
    (tmp_path / "kubectl").chmod(0o755)
    storage = {"root": f"{bench.storage}/gc"}
    profile = bench.profile("by-pod", storage=storage, access={"pod": {"namespace": "a", "name": "login", "root": "/"}})
    paused = bench.apply("paused", switches=["slow"], profile=profile, resources={"gpus": 1})
    paused.trains()
    paused.edit(suspend=True)
    needed = bench.storage / f"gc/default/paused/{paused.reaches('Suspended')['fingerprint']}/checkpoints"
    stale = [bench.storage / f"gc/default/{name}/{'0' * 16}/checkpoints" for name in ("paused", "deleted")]
    run("mkdir", "-p", *stale, user=JOB_USER)

    def gc(*options):
        done = bench.cli("gc", "--profile", profile, *options, "-o", "json", before_path=tmp_path)
        return {Path(folder["path"]): folder["keptBecause"] for folder in done.json["folders"]}

    assert gc() == gc("--delete") == {needed: "paused is Suspended", **dict.fromkeys(stale)}
    assert gc("--delete", "--results", "paused", "deleted")[needed.parent] == "paused is Suspended"
    assert list(bench.storage.glob(f"gc/default/*/{'?' * 16}/*/step-*")) and not any(
        path.parent.exists() for path in stale
    )
    pushed = bench.cli("push", tmp_path, "--profile", profile, before_path=tmp_path).out.strip()
    assert Path(pushed, "kubectl").owner() == JOB_USER


@pytest.mark.parametrize("command", ["status", "logs", "report", "pull", "rerun", "gc", "doctor", "push"])
def test_an_unknown_name_or_a_dead_cluster_gets_one_line(bench, tmp_path, command):
    named = ["--profile=unknown"] if command in ("gc", "doctor", "push") else ["unknown"]
    named += [__file__] if command == "push" else []
    dead = bench.cluster.kubernetes.kubeconfig.read_text()
    (tmp_path / "dead").write_text(dead.replace(*(f":{bench.cluster.ports[name]}" for name in ("apiserver", "health"))))
    for options, code, words in [([], 2, "there is no"), ([f"--kubeconfig={tmp_path}/dead"], 1, "cannot reach")]:
        done = bench.cli(command, *named, *options)
        assert (done.code, done.out, done.err.count("\n")) == (code, "", 1), done.err
        assert words in done.err
