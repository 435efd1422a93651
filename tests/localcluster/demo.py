"""`make demo`: the example run, on the local cluster or, run as a module, with no cluster."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from localcluster.machine import PROJECT, ClusterError

EXAMPLE = PROJECT / "examples/function-calling.yaml"
DATA, NAME = "home-assistant.jsonl", "home-assistant"


def on_cluster(cluster):
    shutil.copyfile(EXAMPLE.with_name(DATA), cluster.storage / DATA)
    manifest = EXAMPLE.read_text().replace(f"./{DATA}", str(cluster.storage / DATA))
    print(f"$ kubectl apply -f -\n{manifest[manifest.index('apiVersion') :]}")
    cluster.kubectl("delete", "finetunerun", NAME, "--ignore-not-found")  # finished work is found again on disk
    cluster.kubectl("apply", "-f", "-", input=manifest)
    shown, status = None, {}
    while status.get("state") not in ("Succeeded", "Failed"):
        time.sleep(1)
        cluster.pods["operator"].check_liveness()
        status = json.loads(cluster.kubectl("get", "finetunerun", NAME, "--output=json"))["status"]
        if (line := f"{status.get('state', 'Pending'):<11} {status.get('message', '')}") != shown:
            print(shown := line, flush=True)
    print(f"\n$ kubectl get finetuneruns\n{cluster.kubectl('get', 'finetuneruns')}")
    if status["state"] == "Failed":
        raise ClusterError(f"The run failed. Its log is {status.get('logPath')}.")
    show_an_answer(status)


def without_cluster():
    command = [Path(sys.executable).with_name("slurmtune"), "run", EXAMPLE, "--output=json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    status = json.loads(done.stdout)
    print(f"\n{status['state']}: {status['message']}\nThe adapter is in {status['adapterPath']}\n")
    show_an_answer(status)


def show_an_answer(status):
    scores = max(Path(status["adapterPath"]).parent.glob("scores/*"), key=lambda folder: folder.stat().st_mtime)
    before, after = (json.loads((scores / f"{side}.json").read_text())["answers"] for side in ("base", "tuned"))
    right = [[row for row in rows if row["answer"] == row["reference"]] for rows in (before, after)]
    print(
        f"Of {len(after)} held-out prompts, the base model gets {len(right[0])} right, and the tuned {len(right[1])}."
    )
    tuned = (right[1] or after)[0]
    base = before[after.index(tuned)]
    question = base["prompt"].rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
    for label, text in [("One of them", question), ("Base model", base["answer"]), ("Tuned", tuned["answer"])]:
        print(f"{label}:\n  " + text.strip().replace("\n", "\n  "))


if __name__ == "__main__":
    without_cluster()
