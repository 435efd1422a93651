"""Specs that pydantic and the API server must both refuse, with words that the refusal has to hold."""

from support.objects import KEY_REF, profile_manifest, run_manifest

_SECRET = {"secretKeyRef": {"name": "s", "key": "k"}}
_TWO_USERS = [{"namespace": "a", "user": "one"}, {"namespace": "b", "user": "two"}]

REFUSALS = {
    "no data": (run_manifest(datasets=[]), "datasets"),
    "a relative path": (run_manifest(datasets=[{"source": "./a b.json"}]), "absolute path"),
    "a broken slice": (run_manifest(datasets=[{"source": "/d", "split": "train[5]"}]), "split"),
    "an unknown format": (run_manifest(datasets=[{"source": "/d", "format": "yaml"}]), "format"),
    "a path with a revision": (run_manifest(model={"source": "/m", "revision": "main"}), "revision applies"),
    "epochs and steps": (run_manifest(training={"epochs": 1, "maxSteps": 5}), "epochs or maxSteps"),
    "a rate of zero": (run_manifest(training={"learningRate": 0}), "learningRate"),
    "a rank of zero": (run_manifest(lora={"rank": 0}), "rank"),
    "negative hold-out": (run_manifest(data={"holdoutRows": -1}), "holdoutRows"),
    "hold-out in words": (run_manifest(data={"holdoutRows": "some"}), "holdoutRows"),
    "more nodes than GPUs": (run_manifest(resources={"gpus": 2, "nodes": 3}), "nodes cannot exceed gpus"),
    "nodes alone": (run_manifest(resources={"nodes": 2}), "nodes cannot exceed gpus"),
    "Slurm's time syntax": (run_manifest(resources={"timeLimit": "10:00:00"}), "such as 90s"),
    "a size in GB": (run_manifest(resources={"memoryPerGpu": "40GB"}), "such as 512Mi"),
    "saving every 0 steps": (run_manifest(checkpoint={"every": 0}), "every"),
    "an empty budget": (run_manifest(budget={"gpuHours": 0}), "gpuHours"),
    "two partitions in one": (run_manifest(scheduling={"partitions": ["a,b"]}), "partitions"),
    "a value and a Secret": (run_manifest(env=[{"name": "A", "value": "", "valueFrom": _SECRET}]), "exactly one"),
    "a reserved variable": (run_manifest(env=[{"name": "SLURMTUNE_ORDER", "value": "{}"}]), "reserved"),
    "a variable's name": (run_manifest(env=[{"name": "A=B", "value": "1"}]), "variable's name"),
    "no model": (run_manifest(model={}), "set source or fromRun"),
    "two starts": (run_manifest(model={"fromRun": "a", "adapter": "/a"}), "at most one of"),
    "an adapter from scratch": (
        run_manifest(method="lora", model={"source": "/m", "fromScratch": True}),
        "method full",
    ),
    "a URL with a revision": (run_manifest(datasets=[{"source": "s3://b/k", "revision": "1"}]), "revision applies"),
    "shares over 1": (run_manifest(datasets=[{"source": "/a", "share": 0.6}] * 2), "add up to at most 1"),
    "no share left": (run_manifest(datasets=[{"source": "/a", "share": 1}, {"source": "/b"}]), "leave room"),
    "sharded qlora": (run_manifest(method="qlora", resources={"strategy": "fsdp"}), "neither qlora"),
    "an empty rule": (run_manifest(evaluation={"gate": [{"metric": "loss"}]}), "set min, max or"),
    "a rule in percent": (run_manifest(evaluation={"gate": [{"metric": "accuracy", "min": 80}]}), "write 0.8"),
    "min over max": (run_manifest(evaluation={"gate": [{"metric": "loss", "min": 2, "max": 1.5}]}), "cannot exceed"),
    "pushing a score": (run_manifest(task="evaluate", output={"hub": {"repo": "a/b"}}), "pushes nothing"),
    "no address": (profile_manifest(slurm={"tokenSecretRef": KEY_REF}), "set url"),
    "two runtimes": (profile_manifest(runtime={"python": "/p", "image": "i"}), "at most one of managed"),
    "mounts with no image": (profile_manifest(runtime={"mounts": ["/data"]}), "only to image"),
    "an option as a host": (profile_manifest(access={"ssh": "-oProxyCommand=x"}), "must be a host"),
    "no credentials": (profile_manifest(slurm={"url": "http://slurm"}), "exactly one"),
    "a relative root": (profile_manifest(storage={"root": "runs"}), "absolute path"),
    "a namespace twice": (profile_manifest(tenants=[_TWO_USERS[0]] * 2), "each namespace once"),
    "one token, two users": (
        profile_manifest(slurm={"url": "http://slurm", "tokenSecretRef": KEY_REF}, tenants=_TWO_USERS),
        "serves one user",
    ),
}
