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
    rows = [json.loads(line) for line in Path(status["answersPath"]).read_text().splitlines()]
    before, after = ([row for row in rows if row[side]["right"]] for side in ("base", "tuned"))
    print(f"Of {len(rows)} held-out prompts, the base model gets {len(before)} right, and the tuned {len(after)}.")
    row = (after or rows)[0]
    texts = {"One of them": row["asked"], "Base model": row["base"]["answer"], "Tuned": row["tuned"]["answer"]}
    for label, text in texts.items():
        print(f"{label}:\n  " + text.strip().replace("\n", "\n  "))


if __name__ == "__main__":
    without_cluster()
