import json

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import ClusterError
from support.bench import condition
from support.objects import run_manifest
from support.refusals import REFUSALS

TYPO = (run_manifest(training={"learningrate": 1}), "learningrate")


def dry_run(cluster, manifest):
    return json.loads(cluster.kubectl("create", "--dry-run=server", "-o=json", "-f", "-", input=json.dumps(manifest)))


@pytest.mark.parametrize(("manifest", "words"), [*REFUSALS.values(), TYPO], ids=[*REFUSALS, "a typo"])
def test_the_api_server_refuses(cluster, manifest, words):
    with pytest.raises(ClusterError, match=words):
        dry_run(cluster, manifest)


def test_a_new_run_is_stored_as_written_and_never_looks_finished(cluster):
    manifest = run_manifest(data={"holdoutRows": "5%"}, checkpoint={"every": 500}, lora={"overrides": {"a": [1]}})
    stored = dry_run(cluster, manifest)
    assert (stored["spec"], stored["status"]) == (manifest["spec"], {"observedGeneration": -1})


def test_kubectl_explain_gives_meaning_and_default(cluster):
    text = " ".join(cluster.kubectl("explain", "ftr.spec.training.batchSize").split())
    assert "rows per optimiser step" in text
    assert "Default: 32" in text


def test_a_profile_says_whether_slurm_answers(bench):
    def status(name):
        found = json.loads(bench.kubectl("get", "slurmprofile", name, "-o=json"))["status"]
        return condition(found, "Ready") and found

    bench.secret("wrong-key", key="x" * 32)
    key = {"namespace": "default", "name": "wrong-key", "key": "key"}
    bench.profile("locked-out", slurm={"url": bench.cluster.slurm.url, "jwtKeySecretRef": key})
    good, bad = wait_until(lambda: status("default")), wait_until(lambda: status("locked-out"))
    assert (condition(good, "Ready")["status"], good["slurmVersion"][:5]) == ("True", bench.cluster.release)
    assert good["apiVersion"] == {"24.11": "v0.0.42", "26.05": "v0.0.45"}[bench.cluster.release]
    assert condition(bad, "Ready")["reason"] == "SlurmTokenRejected"
    bench.secret("wrong-key", key=bench.cluster.slurm.jwt_key.read_text())
    wait_until(lambda: condition(status("locked-out"), "Ready")["status"] == "True")
