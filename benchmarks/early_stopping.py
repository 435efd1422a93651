"""The same real sweep on the local cluster, with and without early stopping: hours, steps and the winner."""

import json
import sys
from pathlib import Path

from localcluster.cluster import Cluster
from localcluster.daemons import wait_until
from support.bench import Bench, Run
from support.objects import sweep_manifest
from support.tiny import alpaca_rows, make_model, write_jsonl

PARAMETERS = [
    {"path": "lora.rank", "values": [2, 16]},
    {"path": "training.learningRate", "values": [1e-5, 1e-4, 1e-3, 1e-2]},
]


def sweep(bench, name, stops_early):
    template = {
        "model": {"source": str(bench.storage / "model")},
        "datasets": [{"source": str(bench.storage / "rows.jsonl")}],
        "training": {"maxSteps": 1500, "batchSize": 8},
        "evaluation": {"prompts": 0},
    }
    bench.cluster.apply(sweep_manifest((), template, name, parameters=PARAMETERS, earlyStopping=stops_early))
    subject = Run(bench, name, kind="sweep")
    wait_until(lambda: subject.get()["status"].get("state") in ("Succeeded", "Failed"), 3600)
    runs = json.loads(bench.kubectl("get", "ftr", f"--selector=slurmtune.dev/sweep={name}", "--output=json"))["items"]
    status, steps = subject.get()["status"], sum(run["status"]["progress"]["step"] for run in runs)
    print(f"{name}: {status['gpuHours']:.3f} GPU hours, {steps:,} steps. {status['message']}", flush=True)
    return status["gpuHours"]


if __name__ == "__main__":
    Cluster("benchmark").destroy()
    cluster = Cluster("benchmark")
    try:
        cluster.up()
        make_model(cluster.storage / "model").chmod(0o755)
        write_jsonl(cluster.storage / "rows.jsonl", alpaca_rows(2000))
        local = Bench(cluster, Path(sys.executable).with_name("slurmtune-operator"))
        local.start_operator()
        # The first pays for scoring the base model, which makes the saving look no larger than it is.
        early, whole = sweep(local, "early", True), sweep(local, "whole", False)
        print(f"Early stopping saves {1 - early / whole:.0%} of the hours")
    finally:
        cluster.destroy()
