"""The charts on an API server of their own, since these tests install and uninstall."""

import json
import re
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import pytest
from ruamel.yaml import YAML

from localcluster.daemons import wait_until
from localcluster.machine import PROJECT, TOOLS, ClusterError, run
from slurmtune_operator.main import parser
from support.objects import KEY_REF, a_run, endpoint_manifest, run_manifest
from support.planes import control_plane
from support.scenario import Scenario, succeeded, training

pytestmark = pytest.mark.xdist_group("chart")
CHART = PROJECT / "charts/slurmtune"
OPERATOR = "--as=system:serviceaccount:slurmtune:slurmtune"


@pytest.fixture(scope="module")
def plane():
    yield from control_plane("test-chart")


def get(plane, *what):
    return json.loads(plane.kubectl("get", *what, "--output=json"))


def may(plane, *request):
    with suppress(ClusterError):
        return plane.kubectl("auth", "can-i", *request).strip() == "yes"
    return False


def rendered(plane, chart, values):
    return [
        found for found in YAML(typ="safe").load_all(plane.kubernetes.helm("template", chart, values=values)) if found
    ]


def test_it_installs_over_nothing_upgrades_its_crds_and_leaves_the_runs(plane, tmp_path):
    older = shutil.copytree(CHART, tmp_path / "older")
    definition = older / "crds/finetuneruns.yaml"
    definition.write_text(definition.read_text().replace("  retries:\n", "  gone:\n"))
    for file in (older / "crds/slurmprofiles.yaml", older / "templates/_helpers.tpl"):
        file.write_text(re.sub(r'(?<!slurmtune\.)selector(?=[:")])', "gone", file.read_text()))
    assert "No namespace may train yet" in plane.kubernetes.install_chart(chart=older)
    profile = get(plane, "slurmprofile", "default")
    assert profile["spec"]["slurm"] == {
        "url": "http://soperator-rest-svc.soperator.svc:6820",
        "jwtKeySecretRef": {"namespace": "soperator", "name": "soperator-rest-jwt-key", "key": "rest_jwt.key"},
    }
    with pytest.raises(ClusterError, match="retries"):
        plane.apply(run_manifest(retries=1))

    tenants = [{"namespace": "default", "user": "a"}]
    plane.kubernetes.install_chart(
        {"tenants": tenants, "networkPolicy": {"enabled": True}, "dashboard": {"enabled": True}}
    )
    upgraded = get(plane, "slurmprofile", "default")
    assert (upgraded["metadata"]["uid"], upgraded["spec"]["tenants"]) == (profile["metadata"]["uid"], tenants)
    assert "selector" in upgraded["spec"]["access"]["pod"].keys() - profile["spec"]["access"]["pod"].keys()
    wait_until(lambda: "retries" in plane.kubectl("explain", "ftr.spec"))
    plane.apply(run_manifest(retries=1))

    plane.kubernetes.helm("uninstall", "slurmtune", "--namespace=slurmtune")
    assert get(plane, "ftr", "run")["spec"]["retries"] == 1
    assert get(plane, "slurmprofiles")["items"] == []
    plane.kubernetes.install_chart()
    assert get(plane, "slurmprofile", "default")
    plane.kubectl("delete", "ftr", "run")


def test_the_pod_passes_the_restricted_standard_and_its_options_are_the_operators(plane):
    plane.kubernetes.install_chart({"watchNamespaces": ["default"], "profile": {"create": False}})
    plane.kubectl("label", "namespace", "slurmtune", "pod-security.kubernetes.io/enforce=restricted")
    deployment = get(plane, "deployment", "slurmtune", "--namespace=slurmtune")["spec"]
    spec = deployment["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial", "namespace": "slurmtune"}, "spec": spec}
    plane.kubectl("create", "--dry-run=server", "--filename=-", input=json.dumps(pod))
    (container,) = spec["containers"]
    assert (deployment["replicas"], container["securityContext"]["readOnlyRootFilesystem"]) == (2, True)
    options = parser().parse_args(container["args"])
    assert (options.namespace, options.metrics[1]) == (["default"], 9090)
    assert options.liveness.endswith(f":8080{container['livenessProbe']['httpGet']['path']}")


def test_for_named_namespaces_it_has_no_right_elsewhere_and_needs_none(plane):
    for namespace in ("team", "slurm"):
        plane.kubectl("create", "namespace", namespace)
    plane.kubectl("create", "secret", "generic", "jwt", "--namespace=slurm", f"--from-literal=key={'k' * 32}")
    slurm = {"url": f"http://127.0.0.1:{plane.ports['slurmrestd']}", "jwtKeySecretRef": KEY_REF}
    tenants = [{"namespace": "team", "user": "a", "limits": {"maxJobs": 1}}]
    plane.kubernetes.install_chart(
        {"watchNamespaces": ["team"], "tenants": tenants, "profile": {"spec": {"slurm": slurm}}}
    )
    assert may(plane, "get", "secret/jwt", "--namespace=slurm", OPERATOR)
    for request in ["get secret/other -n slurm", "get secrets -n default", "list secrets -n team", "list ftr -A"]:
        assert not may(plane, *request.split(), OPERATOR), request

    plane.kubernetes.admit_operator()
    health = f"http://127.0.0.1:{plane.ports['health']}/healthz"
    plane.start_operator("--namespace=team", f"--liveness={health}")
    try:
        plane.apply(run_manifest("ours", "team"), run_manifest("theirs"))
        wait_until(lambda: get(plane, "ftr", "ours", "--namespace=team")["status"].get("reason") == "SlurmUnreachable")
        wait_until(lambda: get(plane, "slurmprofile", "default")["status"].get("conditions"))
        assert get(plane, "ftr", "theirs")["status"] == {"observedGeneration": -1}
        assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(health).status == 200
    finally:
        plane.daemons.stop("operator")
    assert "403" not in plane.daemons.log("operator").read_text().replace(",403", "")


def test_users_get_runs_with_kubernetes_own_roles_but_never_their_status(plane):
    plane.kubernetes.install_chart()
    for role in ("view", "edit"):
        plane.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    wait_until(lambda: may(plane, "create", "ftr", "--as=edit"))
    assert may(plane, "watch", "ftr", "--as=view") and may(plane, "get", "slurmprofiles", "--as=view")
    assert not may(plane, "create", "ftr", "--as=view")
    assert not may(plane, "patch", "ftr", "--subresource=status", "--as=edit")
    assert not may(plane, "patch", "slurmprofiles", "--as=edit")


@pytest.mark.parametrize("values", [{"tenant": []}, {"storageRoot": "runs"}, {"tenants": [{"namespace": "a"}]}])
def test_a_wrong_value_is_refused(plane, values):
    with pytest.raises(ClusterError, match="specifications of the schema"):
        rendered(plane, CHART, values)


def test_the_monitoring_objects_carry_the_rules_and_find_the_service(plane):
    values = {"serviceMonitor": {"enabled": True, "labels": {"release": "x"}}, "alerts": {"enabled": True}}
    found = {document["kind"]: document for document in rendered(plane, CHART, values)}
    monitor = found["ServiceMonitor"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= found["Service"]["metadata"]["labels"].items()
    assert monitor["metadata"]["labels"]["release"] == "x"
    assert found["PrometheusRule"]["spec"] == YAML(typ="safe").load(CHART / "files/alerts.yaml")
    assert "SUCCESS" in run(TOOLS / "usr/bin/promtool", "test", "rules", PROJECT / "tests/e2e/alerts.yaml")


def test_the_run_chart_merges_defaults_and_keeps_text_as_text(plane):
    hostile = "/data/{{ .Release.Name }}: 'a' #b.jsonl"
    defaults = {"model": {"source": "a/b"}, "suspend": True, "training": {"learningRate": 2e-5, "maxSteps": 10**7}}
    own = {"datasets": [{"source": hostile}], "suspend": False, "training": {"seed": 0}}
    (found,) = rendered(
        plane, PROJECT / "charts/finetune-run", {"defaults": defaults, "runs": {"1": own}, "rerun": {"1": 2}}
    )
    assert found["spec"] == defaults | own | {"training": defaults["training"] | {"seed": 0}}
    assert (found["metadata"]["name"], found["metadata"]["annotations"]) == ("1", {"slurmtune.dev/rerun": "2"})


def test_the_run_chart_gives_sweeps_and_endpoints_the_defaults_that_fit_them(plane):
    defaults = run_manifest(profile="other", resources={"gpus": 8, "nodes": 2})["spec"]
    sweep = {"parameters": [{"path": "lora.rank", "values": [8, 16]}], "template": {"retries": 1}}
    values = {"defaults": defaults, "sweeps": {"a": sweep}, "endpoints": {"a": endpoint_manifest()["spec"]}}
    found = {one["kind"]: one for one in rendered(plane, PROJECT / "charts/finetune-run", values)}
    assert found["FineTuneSweep"]["spec"] == sweep | {"template": defaults | {"retries": 1}}
    assert found["FineTuneEndpoint"]["spec"] == endpoint_manifest(profile="other")["spec"]
    assert plane.kubectl("create", "--dry-run=server", "-f", "-", input="".join(map(json.dumps, found.values())))


@pytest.mark.parametrize("file", sorted(PROJECT.glob("tests/frozen/*/values/*")), ids=lambda file: file.stem)
def test_every_releases_values_still_render(plane, file):
    found = rendered(plane, PROJECT / "charts" / file.stem, YAML(typ="safe").load(file))
    ours = "".join(json.dumps(document) for document in found if document["apiVersion"].startswith("slurmtune.dev/"))
    assert "(server dry run)" in plane.kubectl("apply", "--dry-run=server", "--filename=-", input=ours)


@pytest.mark.parametrize(
    ("name", "path"), [("flux", ["values"]), ("argocd-application", ["source", "helm", "valuesObject"])]
)
def test_the_gitops_examples_hold_runs_that_the_api_server_takes(plane, name, path):
    values = next(YAML(typ="safe").load_all(PROJECT / f"examples/gitops/{name}.yaml"))["spec"]
    for key in path:
        values = values[key]
    (found,) = rendered(plane, PROJECT / "charts/finetune-run", values)
    assert "created" in plane.kubectl("create", "--dry-run=server", "--filename=-", input=json.dumps(found))


def lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{json.dumps(key)}] = {lua(child)}" for key, child in value.items()) + "}"
    return "{" + ", ".join(map(lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def test_argo_cd_gets_each_runs_health(plane):
    scripts = YAML(typ="safe").load(PROJECT / "examples/gitops/argocd-health.yaml")["data"]
    script = scripts["resource.customizations.health.slurmtune.dev_FineTuneRun"]
    cases = [
        (a_run(), "Progressing"),
        (training().run, "Progressing"),
        (succeeded().run, "Healthy"),
        (succeeded().edit(training={"seed": 1}).run, "Progressing"),
        (Scenario().exits(65).run, "Degraded"),
        (Scenario(suspend=True).run, "Suspended"),
    ]
    for subject, health in cases:
        program = f"obj = {lua(subject.wire())}\nprint((function()\n{script}\nend)().status)"
        assert subprocess.check_output([TOOLS / "usr/bin/lua5.1", "-"], input=program, text=True).strip() == health
