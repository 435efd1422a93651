"""Objects that the API server stores and the operator cannot read, as under the CRDs of a later release."""

import json

import pytest

from localcluster.daemons import wait_until
from localcluster.machine import ClusterError
from support.bench import Run
from support.objects import sweep_manifest

SPEC = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties"


@pytest.fixture
def later_crd(bench):
    def patch(operation):
        step = {"op": operation, "path": f"{SPEC}/task/enum/0", "value": "dream"}
        bench.kubectl("patch", "crd", "finetuneruns.slurmtune.dev", "--type=json", f"--patch={json.dumps([step])}")

    patch("add")
    yield
    patch("remove")


def edits(run, **spec):
    try:
        run.edit(**spec)
    except ClusterError:  # the API server takes a moment to load a CRD
        return False
    return True


def test_an_unreadable_run_says_so_can_be_stopped_and_holds_up_no_other(bench, later_crd):
    tenant = bench.cluster.profile()["spec"]["tenants"][0] | {"limits": {"maxGpus": 4}}
    profile = bench.profile("limited", tenants=[tenant])
    run = bench.apply("unreadable", switches=["slow"], profile=profile)
    run.trains()
    wait_until(lambda: edits(run, task="dream"))
    assert "spec.task: Input should be" in run.reaches("Training", "Unreadable")["message"]

    bench.kill_operator()  # a new one lists the namespace, to count its GPUs
    bench.start_operator()
    bench.apply("beside-it", profile=profile, training={"maxSteps": 1}, resources={"gpus": 1}).succeeds()

    run.edit(suspend=True)
    run.reaches("Failed", "Unreadable")
    assert (run.outcomes(), bench.queue()) == (["Stopped"], [])
    run.assert_true_hours()
    run.edit(task="sft")
    assert run.until(lambda status: status["state"] == "Suspended", may_fail=True)["work"]["checkpointStep"] > 0


def test_a_sweep_says_why_the_api_server_refuses_its_runs(bench):
    runs = {
        "apiGroups": ["slurmtune.dev"],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["finetuneruns"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [runs]},
        "validations": [{"expression": "!object.metadata.name.startsWith('refused-')", "message": "not in this house"}],
    }
    binding = {"policyName": "house", "validationActions": ["Deny"]}
    for kind, spec in {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}.items():
        bench.cluster.apply(
            {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "house"}, "spec": spec}
        )
    probe = json.dumps(
        sweep_manifest()
        | {"kind": "FineTuneRun", "metadata": {"name": "refused-probe"}, "spec": sweep_manifest()["spec"]["template"]}
    )

    def is_in_force():
        try:
            bench.kubectl("create", "--dry-run=server", "-f", "-", input=probe)
        except ClusterError as error:
            return "not in this house" in str(error)
        return False

    wait_until(is_in_force)
    bench.cluster.apply(sweep_manifest(name="refused"))
    assert "not in this house" in Run(bench, "refused", kind="sweep").reaches("Failed", "InvalidSweep")["message"]
