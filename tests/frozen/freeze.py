"""python -m frozen.freeze NAME: a new set of fixtures, from real runs on a local cluster. Old sets are never edited."""

import json
import lzma
import shutil
import sys
import tarfile
from pathlib import Path

from localcluster.cluster import Cluster
from localcluster.machine import JOB_USER, PROJECT
from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.crd import definitions
from support.bench import Bench, Run
from support.login_node import LoginNode
from support.objects import endpoint_manifest, run_manifest, sweep_manifest
from support.tiny import alpaca_rows, make_model, write_jsonl

TRAINING = {"maxSteps": 40, "batchSize": 2, "learningRate": 3e-3}
REWARD = "def grade(sample, item):\n    return len(sample['output_text']) / 1000"


def work(bench, snapshot):
    small = {"data": {}, "training": TRAINING, "lora": {"rank": 2}, "evaluation": {"prompts": 2, "maxNewTokens": 4}}
    graded = small["evaluation"] | {"graders": [{"name": "holds", "type": "contains"}]}
    finished = bench.apply("finished", **small | {"evaluation": graded})
    finished.succeeds()
    asked = {"task": "predict", "resources": {"gpus": 1}, "evaluation": {"maxNewTokens": 4}}
    bench.apply("predicted", **small | asked).succeeds()
    bench.apply("failed", datasets=[{"source": "/missing.jsonl"}]).reaches("Failed")
    halfway = bench.apply("halfway", switches=["slow"], **small)
    halfway.until(lambda status: status.get("progress", {}).get("step", 0) >= 5)
    snapshot("training")
    halfway.edit(suspend=True)
    halfway.reaches("Suspended")

    rft = {"rewards": [{"name": "long", "type": "python", "source": REWARD}], "samples": 4, "maxNewTokens": 4}
    sampled = small | {"resources": {"gpus": 1}, "training": TRAINING | {"maxSteps": 20}}
    bench.apply("rewarded", task="rft", rft=rft, **sampled).succeeds()
    sampling = bench.apply("sampling", switches=["slow"], task="rft", rft=rft, **sampled)
    sampling.until(lambda status: status.get("progress", {}).get("step", 0) >= 2)
    sampling.edit(suspend=True)
    sampling.reaches("Suspended")
    distill = {"teacher": {"source": str(bench.storage / "teacher")}, "maxNewTokens": 4}
    bench.apply("distilled", task="distill", distill=distill, **sampled).succeeds()

    chosen = {
        "model": {"source": str(bench.storage / "model"), "addTokens": ["<label>"]},
        "data": {"validation": [{"source": str(bench.storage / "alpaca.jsonl"), "split": "train[:2]"}]},
        "training": TRAINING | {"select": "best", "validateEvery": 2},
        "scheduling": {"mail": {"user": "root", "events": ["RESULT"]}},
    }
    early = bench.apply("early", switches=["slow"], **small | chosen)
    early.until(lambda status: status.get("progress", {}).get("step", 0) >= 5)
    early.edit(finish=True)
    early.reaches("Succeeded", "FinishedEarly")
    early.until(lambda status: status.get("mails") and status["mails"][-1]["state"] == "Sent")

    bench.secret("endpoint", key="not a secret")
    bench.cluster.apply(endpoint_manifest(runs=["finished"], engine="transformers"))
    Run(bench, "endpoint", kind="endpoint").reaches("Serving")
    template = finished.get()["spec"] | {"resources": {"gpus": 1}, "evaluation": small["evaluation"]}
    settings = {"budget": {"gpuHours": 9}, "qos": {"low": 1}, "maxParallel": 1, "earlyStopping": True}
    bench.cluster.apply(sweep_manifest(template=template, **settings))
    sweep = Run(bench, "sweep", kind="sweep")
    sweep.until(lambda status: status.get("leaderboard") and status["leaderboard"][0].get("state") == "Training")
    snapshot("sweeping")
    sweep.succeeds()
    snapshot("swept")


def freeze_a_store(target, cluster):
    """Of a login node: a finished run with a Secret, and a suspended sweep."""
    (user := LoginNode(cluster)).install()
    user.init()
    spec = {"model": {"source": str(cluster.storage / "model")}, "data": {"holdoutRows": 0}}
    spec |= {"datasets": [{"source": str(cluster.storage / "alpaca.jsonl")}], "training": TRAINING | {"maxSteps": 2}}
    env = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "token"}}}]
    documents = run_manifest("kept", **spec, env=env), sweep_manifest(template=spec | {"data": {}}, suspend=True)
    assert (done := user("submit", "--detach", user.write("work.yaml", *documents), TOKEN="not a secret")).code == 0, (
        done.err
    )
    user.wait_for_an_empty_queue()
    with tarfile.open(target / "store.tar.xz", "w:xz") as archive:
        archive.add(store := user.root / f".slurmtune-{JOB_USER}", store.name, filter=_without_logs_and_code)


def freeze(target, cluster):
    def snapshot(name):
        found = json.loads(cluster.kubectl("get", "slurmtune", "--output=json"))["items"]
        for profile in (one for one in found if one["kind"] == "SlurmProfile"):
            del profile["spec"]["env"]  # it may name the network's proxies
        (target / "stored" / f"{name}.json").write_text("".join(f"{json.dumps(one)}\n" for one in found))

    storage, bench = cluster.storage, Bench(cluster, Path(sys.executable).with_name("slurmtune-operator"))
    make_model(storage / "model").chmod(0o755)
    make_model(storage / "teacher", seed=1).chmod(0o755)
    write_jsonl(storage / "alpaca.jsonl", alpaca_rows())
    shutil.copytree(PROJECT / "tests/e2e/faults", storage / "faults")
    (target / "stored").mkdir(parents=True)
    bench.start_operator()
    work(bench, snapshot)

    comments = bench.slurm("squeue", "--noheader", "--states=all", "--format=%k").splitlines()
    reports = list(filter(None, comments))  # a mail's job reports nothing
    deflated = packed(max(reports, key=len).ljust(REPORT_BYTES + 1))  # runs this small never need that form
    (target / "reports.txt").write_text("\n".join([*reports, deflated, ""]))
    (target / "crds.json.xz").write_bytes(lzma.compress(json.dumps(definitions()).encode()))
    for folder in ("manifests", "values"):
        shutil.copytree(PROJECT / "examples" / folder.removeprefix("manifests"), target / folder, ignore=_all_but_yaml)
    kept = ["model", "teacher", "alpaca.jsonl", "scratch/default/halfway", "scratch/default/sampling"]
    runs = ("halfway", "finished", "predicted", "early", "rewarded", "sampling", "distilled")
    kept += [f"runs/default/{name}" for name in runs]
    with tarfile.open(target / "storage.tar.xz", "w:xz") as archive:
        for path in [*map(storage.joinpath, kept), *storage.glob("runs/.cache-*/tokens")]:
            archive.add(path, path.relative_to(storage), filter=_without_logs_and_code)
    bench.tidy()
    freeze_a_store(target, cluster)


def _all_but_yaml(_folder, names):
    return [name for name in names if not name.endswith(".yaml")]


def _without_logs_and_code(entry):
    return None if Path(entry.name).name in ("logs", "code", "controller.log") else entry


if __name__ == "__main__":
    Cluster("freezer").destroy()
    freezer = Cluster("freezer")
    try:
        freezer.up()
        freeze(Path(__file__).with_name(sys.argv[1]), freezer)
    finally:
        freezer.destroy()
