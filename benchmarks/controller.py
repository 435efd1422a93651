"""One operator under a flood of runs, on the local cluster. The partition is paused, so that jobs only queue."""

import argparse
import json
import os
import random
import re
import socket
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from localcluster.cluster import Cluster
from localcluster.daemons import wait_until
from localcluster.machine import JOB_USER
from support.objects import run_manifest

POLL_SECONDS, IDLE_SECONDS, PATIENCE_SECONDS = 5, 60, 3600


def samples(text, name):
    own = "\n".join(line for line in text.splitlines() if line.startswith((f"{name}{{", f"{name} ")))
    return [sample for family in text_string_to_metric_families(own) for sample in family.samples]


class Flood:
    def __init__(self, cluster):
        self.cluster, self.peak_bytes = cluster, 0
        cluster.kubectl("create", "namespace", "other")
        tenants = [{"namespace": namespace, "user": JOB_USER} for namespace in ("default", "other")]
        self.settings = {"tenants": tenants, "scheduling": {"partitions": ["paused"]}}
        cluster.apply(cluster.profile("paused", **self.settings))
        self.start_operator()

    def start_operator(self):
        self.cluster.start_operator(f"--metrics=127.0.0.1:{self.cluster.ports['metrics']}")
        wait_until(self.leads, 120)

    def leads(self):
        with suppress(OSError):
            return self.metric("slurmtune_leader")[None]

    def metric(self, name, by=None):
        address, found = f"http://127.0.0.1:{self.cluster.ports['metrics']}", Counter()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=60) as reply:
            for sample in samples(reply.read().decode(), name):
                found[sample.labels.get(by)] += sample.value
        return found

    def slurm_calls(self):
        return self.metric("slurmtune_slurm_call_seconds_count", "call")

    def writes(self):
        """As the API server counts them. Its own and its controllers' leases are left out, as is the operator's."""
        counted = samples(self.cluster.kubectl("get", "--raw=/metrics"), "apiserver_request_total")
        ours = [one for one in counted if one.labels["group"] == "slurmtune.dev" or one.labels["resource"] == "events"]
        return sum(one.value for one in ours if one.labels["verb"] not in ("GET", "LIST", "WATCH"))

    def jobs(self):
        return dict(line.split() for line in self.cluster.slurm.command("squeue", "-h", "-o", "%i %r").splitlines())

    def peak(self):
        status = Path(f"/proc/{self.cluster.daemons.pid('operator')}/status").read_text()
        self.peak_bytes = max(self.peak_bytes, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]))
        return self.peak_bytes

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, "the operator is stuck"
            time.sleep(0.5)

    def apply(self, count, prefix="run", namespace="default", profile="paused"):
        runs = [run_manifest(f"{prefix}-{number}", namespace, profile=profile) for number in range(count)]
        began = time.monotonic()
        self.cluster.kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, runs)))
        return time.monotonic() - began

    def status(self, name, namespace="default"):
        path = f"/apis/slurmtune.dev/v1alpha1/namespaces/{namespace}/finetuneruns/{name}"
        return self.cluster.kubernetes.get(path)["status"]

    def single_run(self, name):
        """Seconds until another tenant's one job is released."""
        began = time.monotonic()
        self.apply(1, name, "other")
        job = wait_until(lambda: self.status(f"{name}-0", "other").get("jobs"), PATIENCE_SECONDS)[0]["id"]
        wait_until(lambda: "Held" not in self.cluster.slurm.command("squeue", "-h", "-o", "%r", "-j", str(job)))
        return time.monotonic() - began

    def settle(self):
        """Until a whole poll brings no write."""
        while (self.writes(), time.sleep(POLL_SECONDS + 1))[0] != self.writes() or self.is_busy():
            pass

    def is_busy(self):
        return self.metric("slurmtune_work_queue_depth")[None] > 0


def measure(flood, count):
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        applying = pool.submit(flood.apply, count)
        flood.until(lambda: flood.slurm_calls()["release"] >= count / 4)
        beside = pool.submit(flood.single_run, "beside")
        flood.until(lambda: flood.slurm_calls()["release"] > count)
    released, jobs = time.monotonic() - began, flood.jobs()
    assert len(jobs) == count + 1 and not any("Held" in reason for reason in jobs.values())
    yield "kubectl apply, s", applying.result()
    yield "until all are released, s", released
    yield "  as a ratio", released / applying.result()
    yield "another tenant's run meanwhile, s", beside.result()
    yield "the operator's CPU time so far, s", flood.metric("process_cpu_seconds_total")[None]

    flood.settle()
    writes, calls = flood.writes(), flood.slurm_calls().total()
    time.sleep(IDLE_SECONDS)
    yield "writes to Kubernetes in an idle minute", flood.writes() - writes
    yield "requests to Slurm in an idle minute", flood.slurm_calls().total() - calls
    flood.peak()

    flood.cluster.daemons.stop("operator")
    began, writes = time.monotonic(), flood.writes()
    flood.start_operator()
    flood.until(lambda: flood.slurm_calls()["job"] >= count and not flood.is_busy())
    yield "a restart, until all are seen, s", time.monotonic() - began
    yield "  jobs submitted or cancelled", len(flood.jobs().keys() ^ jobs.keys()) + flood.slurm_calls()["submit_held"]
    yield "  writes to Kubernetes", flood.writes() - writes
    yield "peak memory, MB", flood.peak() / 1e6
    yield "a cancel until it shows, slowest of 5, s", max(delay_of_news(flood, f"run-{n}") for n in range(5))

    with socket.create_server(("127.0.0.1", 0), backlog=512) as silent:
        slurm = flood.cluster.profile()["spec"]["slurm"] | {"url": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        flood.cluster.apply(flood.cluster.profile("dead", slurm=slurm, **flood.settings))
        flood.apply(50, "stuck", "other", "dead")
        yield "a run beside 50 on a Slurm that hangs, s", flood.single_run("alive")

    # The first apply shared the cores with the operator and Slurm, which flatters the ratio.
    flood.cluster.daemons.stop("operator")
    yield "kubectl apply with no operator, s", (alone := flood.apply(count, "alone"))
    yield "  the release as a ratio to that", released / alone


def delay_of_news(flood, name):
    time.sleep(random.uniform(0, POLL_SECONDS))
    flood.cluster.slurm.command("scancel", str(flood.status(name)["jobs"][-1]["id"]))
    began = time.monotonic()
    wait_until(lambda: flood.status(name)["state"] == "Failed")
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100, 1000, 10000])
    for count in parser.parse_args().counts:
        Cluster("benchmark").destroy()
        cluster = Cluster("benchmark", os.getenv("SLURM_RELEASE", "24.11"))
        try:
            cluster.up()
            print(f"{count:,} runs")
            for name, value in measure(Flood(cluster), count):
                print(f"  {name:44} {value:8.1f}", flush=True)
        finally:
            cluster.destroy()


if __name__ == "__main__":
    main()
