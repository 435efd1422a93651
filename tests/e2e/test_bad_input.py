from support.bench import condition
from support.tiny import write_jsonl


def test_bad_input_fails_in_prepare_with_its_cause_and_asks_for_no_gpu(bench):
    broken = bench.storage / "broken.jsonl"
    broken.write_text('{"instruction": "a", "output": "b"}\n{"instruction": "a private row\n')
    unanswered = write_jsonl(bench.storage / "unanswered.jsonl", [{"instruction": "a private row", "output": ""}])
    offline = [{"name": "HF_HUB_OFFLINE", "value": "1"}]
    cases = {
        "DatasetNotFound": (
            {"datasets": [{"source": "/no such/$(file).json"}]},
            "/no such/$(file).json does not exist",
        ),
        "InvalidData": ({"datasets": [{"source": str(broken)}]}, "broken.jsonl, line 2: not valid JSON"),
        "NoTrainableTokens": ({"datasets": [{"source": str(unanswered)}]}, "line 1: it has no assistant answer"),
        "ModelNotFound": ({"model": {"source": "org/unknown"}, "env": offline}, "org/unknown"),
        "PythonMissing": ({"profile": bench.profile("no-python", runtime={"python": "/none"})}, "runtime.python"),
        "PackageMissing": ({"profile": bench.profile("bare", runtime={"python": "/usr/bin/python3"})}, "torch"),
        "StorageNotWritable": ({"profile": bench.profile("read-only", storage={"root": "/usr/runs"})}, "write access"),
        "SlurmCommandsMissing": ({"env": [{"name": "PATH", "value": "/usr/bin"}]}, "PATH"),
    }
    runs = {reason: bench.apply(reason.lower(), **spec) for reason, (spec, _) in cases.items()}
    for reason, run in runs.items():
        status = run.reaches("Failed")
        assert (status["reason"], status["failure"]["stage"]) == (reason, "prepare"), status["message"]
        assert cases[reason][1] in status["message"]
        assert (condition(status, "Stalled")["status"], condition(status, "Reconciling")) == ("True", {})
        assert [stage for stage, *_ in run.accounted()] == ["prepare"]
        assert "Traceback" not in run.logs()
    assert "a private row" not in bench.slurm("scontrol", "show", "jobs")

    broken.write_text('{"instruction": "a", "output": "b"}\n')
    mended = runs["InvalidData"]
    mended.kubectl("annotate", "slurmtune.dev/rerun=1")
    assert mended.until(lambda status: "data" in status, may_fail=True)["data"]["rows"] == 1


def test_a_run_waits_for_its_profile_its_tenancy_and_its_secret(bench):
    bench.kubectl("create", "namespace", "team")
    bench.secret("token", key="of another namespace")
    token = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "key"}}}
    run = bench.apply("patient", "team", profile="later", env=[token])
    run.reaches("Pending", "ProfileNotFound")
    bench.profile("later")
    run.reaches("Pending", "NamespaceNotAllowed")
    tenant = bench.cluster.profile()["spec"]["tenants"][0] | {"namespace": "team", "account": "tuning"}
    bench.profile("later", tenants=[tenant])
    assert "team/token" in run.reaches("Pending", "SecretNotFound")["message"]
    assert (run.accounted(), run.get()["metadata"].get("finalizers")) == ([], None)
    bench.kubectl("create", "secret", "generic", "token", "--namespace=team", "--from-literal=key=value")
    run.reaches("Preparing")
