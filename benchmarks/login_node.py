"""`slurmtune list` on a login node with many runs in the store: ended ones, and queued ones.

PYTHONPATH=tests python benchmarks/login_node.py [RUNS]
"""

import json
import os
import re
import resource
import statistics
import sys
import time

from localcluster.cluster import Cluster
from localcluster.machine import PROJECT
from support.login_node import LoginNode
from support.objects import run_manifest

REPEATS = 7
# Each is a real run that has succeeded, with its scores, curves and jobs.
STORE_COPIES = """
import json, sys
from slurmtune_operator.standalone.profile import load_profile
from slurmtune_operator.standalone.store import Store
store, run = Store(load_profile()), json.loads(sys.argv[1])
for number in range(int(sys.argv[2])):
    new = store.created(run | {"metadata": {"name": f"ended-{number}", "namespace": "default"}})
    store.write(None, new | {"status": run["status"] | {"observedGeneration": 1}})
"""


def requests_of(user):
    return int(re.search(r"slurmtune-job.*count:(\d+)|$", user.slurm("sdiag"))[1] or 0)


def measure(label, user, *command):
    cpu, wall, requests = [], [], []
    for _ in range(REPEATS):
        asked, before, began = requests_of(user), resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        done = user(*command)
        assert done.code == 0, done.err
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        wall.append(time.monotonic() - began)
        cpu.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        requests.append(requests_of(user) - asked)
    cpu, wall, requests = map(statistics.median, (cpu, wall, requests))
    print(f"{label:28} {cpu:5.2f} s CPU, {wall:5.2f} s, {requests} requests to Slurm, {done.out.count(chr(10))} lines")


def main(count):
    name = f"{os.getenv('CLUSTER_NAME', 'bench')}-list"
    Cluster(name).destroy()
    cluster = Cluster(name)
    try:
        cluster.start_slurm()
        (user := LoginNode(cluster)).install()
        user.init()
        measure("no run", user, "list")
        stored = map(json.loads, (PROJECT / "tests/frozen/0.1.0-everyday/stored/swept.json").read_text().splitlines())
        run = next(one for one in stored if one["kind"] == "FineTuneRun" and one["status"].get("scores"))
        assert (done := user.shell("python", "-c", STORE_COPIES, json.dumps(run), count)).code == 0, done.err
        measure(f"{count} that have ended", user, "list")
        assert user("delete", *(f"ended-{number}" for number in range(count))).code == 0
        runs = [run_manifest(f"queued-{number}", scheduling={"partitions": ["paused"]}) for number in range(count)]
        began = time.monotonic()
        assert (done := user("submit", "--detach", user.write("queued.yaml", *runs))).code == 0, done.err
        print(f"submit of {count}: {time.monotonic() - began:.1f} s, {len(user.queue())} jobs")
        measure(f"{count} that are queued", user, "list")
    finally:
        cluster.destroy()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
