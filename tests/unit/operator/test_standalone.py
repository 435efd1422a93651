"""The profile file, a pass, and when the controller's job runs."""

import asyncio
import json
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from simulation.network import ModelNetwork
from simulation.operator import Operator
from simulation.standalone import Client, CommandSlurm
from simulation.store import StoredKubernetes
from simulation.world import World
from slurmtune_api.crd import definitions
from slurmtune_api.profile import Connection, SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.tenancy import Tenant
from slurmtune_operator.clusters import SlurmClusters
from slurmtune_operator.ports import Key
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.run.site import Site
from slurmtune_operator.slurm.commands import caller
from slurmtune_operator.slurm.protocol import OutageError, RejectedError
from slurmtune_operator.standalone.controller import Controller
from slurmtune_operator.standalone.controller_request import controller_request
from slurmtune_operator.standalone.memory import Lease
from slurmtune_operator.standalone.profile import ProfileError, load_profile
from support.objects import endpoint_manifest, profile_manifest, run_manifest, sweep_manifest
from support.schemas import schema_of

LEAST = {"kind": "SlurmProfile", "metadata": {"name": "default"}, "spec": {"storage": {"root": "/lab/{user}"}}}


class Login:
    """A user's store, and the simulation's Slurm in calm weather."""

    def __init__(self):
        self.world = World(0)
        self.world.stormy = False
        self.kubernetes = StoredKubernetes(self.world, lambda *_: None)
        self.slurm, self.requests = CommandSlurm(self.world, lambda _: None), Counter()
        self.slurm.max_submit, self.store, exchange = float("inf"), self.kubernetes.user, self.slurm._exchange
        self.slurm._exchange = lambda effect: self.requests.update(["all"]) or exchange(effect)
        self.network = ModelNetwork(self.world, self.slurm)
        self.network.has_services = False

    def command(self, *manifests, **options):
        self.requests.clear()
        store = self.kubernetes.open()
        for manifest in manifests:
            store.apply(manifest)
        return Controller(store, Client(self.slurm), self.network).advance(**options)

    def wait(self, seconds):
        for _ in range(seconds):
            self.world.seconds += 1
            self.slurm.tick()

    def until(self, condition):
        for _ in range(300):
            if condition():
                return
            self.wait(10)
            self.command()
        pytest.fail("it never came about")

    def status(self, name="run", kind="FineTuneRun"):
        return self.kubernetes.stored[Key("default", name, kind)].status

    def controllers(self):
        """What each waits for, and after how many seconds it may begin."""
        return [(job.dependency, max(job.begin - self.world.seconds, 0)) for job in self.slurm.live_controllers()]


@pytest.fixture
def login():
    return Login()


def test_every_namespace_of_the_profile_file_runs_as_the_caller(tmp_path):
    tenants = [{"namespace": "a", "user": "root2", "account": "own"}, {"namespace": "b", "limits": {"maxJobs": 1}}]
    spec = profile_manifest(tenants=tenants, account="lab")["spec"]
    for document, accounts in [(LEAST, [None] * 3), (LEAST | {"spec": spec}, ["own", "lab", "lab"])]:
        (file := tmp_path / "profile.yaml").write_text(json.dumps(document))
        sites = [Site.named(namespace, "run", "default", load_profile(file)) for namespace in "abc"]
        assert [site.connection for site in sites] == [Connection(user=caller())] * 3
        assert [site.tenant.account for site in sites] == accounts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must hold one SlurmProfile"),
        ("a: [", "not valid YAML"),
        ("spec: {}", "spec.storage: Field required"),
        ("spec: {storage: {root: runs}}", "spec.storage.root"),
        ("spec: {storage: {root: /a}, acount: x}", "spec.acount: unknown field"),
        ("{kind: FineTuneRun, spec: {storage: {root: /a}}}", "kind"),
    ],
)
def test_a_wrong_profile_file_is_named(tmp_path, text, words):
    (file := tmp_path / "profile.yaml").write_text(text)
    with pytest.raises(ProfileError, match=f"{file}.*{words}"):
        load_profile(file)


def test_the_operator_never_runs_slurms_commands_for_a_tenant():
    with pytest.raises(ValidationError, match=r"(?s)spec\.slurm.*spec\.tenants"):
        SlurmProfile.model_validate(LEAST)
    assert {"slurm", "tenants"} <= set(schema_of(definitions()["slurmprofiles.yaml"])["properties"]["spec"]["required"])
    clusters = SlurmClusters(None, None, None, None)
    for use in (clusters.client, lambda forged: asyncio.run(clusters.seal(forged, "default"))):
        with pytest.raises(OutageError, match="names no Slurm"):
            use(Connection(user="root"))


def test_a_pass_asks_slurm_less_often_than_the_operator(login):
    login.command(*(run_manifest(f"run-{number}") for number in range(12)))
    login.until(lambda: all(run.status.state == "Training" for run in login.kubernetes.stored.values()))
    login.wait(5)
    login.command()
    assert login.requests["all"] == 1
    login.command(unless_within=5)
    assert login.requests["all"] == 0

    parts = {"slurm": login.slurm, "kubernetes": login.kubernetes, "network": login.network}
    operator = Operator(SimpleNamespace(world=login.world, reconciler=Reconciler, **parts))
    for _ in range(2):  # its start, and then one round
        login.requests.clear()
        login.wait(5)
        for _ in range(50):
            operator.take_turn()
    assert login.requests["all"] == 13


def test_at_rest_there_is_no_job_no_request_and_no_write(login):
    assert login.command() == [] and not login.requests
    login.command(run_manifest(), run_manifest("waits", model={"fromRun": "missing"}))
    login.until(lambda: login.status().state == "Succeeded")
    assert login.controllers() == []
    login.store.delete(FineTuneRun, "default", "waits")
    login.command()
    before = login.store.records.read("controller")
    assert login.command() == [] and not login.requests and login.store.records.read("controller") == before


def test_the_controller_waits_for_what_can_change_a_run(login):
    login.command(run_manifest())
    assert sorted(login.controllers()) == [("", 60), ("afterany:1", 0)], "a queued job may be one that never starts"
    login.until(lambda: login.status().state == "Training")
    assert login.controllers() == [("afterany:2", 0)]

    job = login.slurm.jobs[2]
    login.slurm._end(job, "FAILED", 1)
    login.command()
    assert login.controllers() == [("", 10)], "the pause before a retry"
    login.until(lambda: login.status().state == "Training")

    login.slurm.ask_to_stop = lambda _: asyncio.sleep(0)
    login.wait(1)
    login.command(run_manifest(suspend=True))
    assert login.controllers() == [("afterany:3?after:3+6", 0)], "the end of stopGrace"


def test_a_job_that_slurm_has_forgotten_is_read_from_its_ledger_with_no_further_job(login):
    login.slurm._has_accounting = False
    for _ in range(3):
        login.command(run_manifest())
        login.wait(600)
    login.command()
    assert (login.status().state, len(login.slurm.jobs)) == ("Succeeded", 3)
    assert login.status().gpu_hours == pytest.approx(sum(map(login.slurm.gpu_hours, login.slurm.jobs.values())), 1e-4)


def test_a_sweep_is_looked_at_meanwhile_only_if_it_stops_runs_early(login):
    login.command(sweep_manifest([1e-4]))
    login.until(lambda: login.status("sweep-lr-0.0001").state == "Training")
    assert login.controllers() == [("afterany:2", 0)]
    login.command(sweep_manifest([1e-4], earlyStopping=True))
    assert login.controllers()[0][0].startswith("afterany:2?after:2+")


def test_an_endpoint_gives_its_jobs_address(login):
    def status():
        return login.status("endpoint", "FineTuneEndpoint")

    login.command(endpoint_manifest(model={"source": "org/model"}))
    assert status().url is None
    login.until(lambda: status().state == "Serving")
    assert (status().url, login.controllers()) == ("http://10.0.0.1:18002/v1", [("afterany:2", 0)])


def test_a_missing_secret_needs_no_job_and_its_arrival_is_seen_at_once(login):
    login.command(run_manifest(env=[{"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "a"}}}]))
    assert (login.status().reason, login.controllers()) == ("SecretNotFound", [])
    login.store.put_secret("default", "a", "a", b"secret")
    login.command()
    assert login.slurm.jobs[1].request.environment["A"] == "secret"


def test_a_namespaces_limit_holds_from_pass_to_pass(login):
    login.store.profile.spec.tenants = [Tenant(namespace="default", user="tuner", limits={"maxJobs": 1})]
    login.command(run_manifest("a"), run_manifest("b"))

    def are_done():
        assert sum(map(login.slurm.is_alive, login.slurm.jobs.values())) <= 1
        return {login.status(name).state for name in "ab"} == {"Succeeded"}

    login.until(are_done)


def test_with_room_for_one_job_the_work_gets_it_and_the_command_says_so(login):
    login.slurm.max_submit = 1
    (notice,) = login.command(run_manifest())
    assert "cannot be queued" in notice and login.slurm.jobs[1].released
    login.until(lambda: login.status().state == "Training")
    login.slurm._end(login.slurm.jobs[2], "FAILED", 1)
    login.command()
    assert len(login.controllers()) == 1, "it has the place during the pause before a retry"
    login.until(lambda: login.status().state == "Succeeded")


def test_another_cluster_that_shares_the_disk_leaves_live_runs_alone(login):
    login.command(run_manifest())
    login.until(lambda: login.status().state == "Training")
    own, other, before = login.slurm, CommandSlurm(login.world, lambda _: None), login.status()
    other.name, other.max_submit, login.slurm = "other", float("inf"), other
    (notice,) = login.command(run_manifest("new"))
    assert "on the cluster model, and this is other" in notice
    assert (other.jobs, other.controllers, login.status()) == ({}, {}, before)

    login.slurm = own
    login.until(lambda: login.status().state == login.status("new").state == "Succeeded")
    login.slurm = other
    assert login.command(run_manifest("later")) == [] and len(other.jobs) == 1


@pytest.mark.parametrize(("refuses_all", "words"), [(True, "Not here"), (False, "Access/permission denied")])
def test_a_job_that_a_compute_node_may_not_submit_waits_for_a_command(login, refuses_all, words):
    async def refuse(*_):
        raise RejectedError("JobRejected", words)

    login.command(run_manifest())
    login.wait(100)
    job, node = login.slurm.live_controllers()[0], Client(login.slurm)
    job.state = "RUNNING"
    vars(node).update(dict.fromkeys(["submit_held", *["submit", "check"] * refuses_all], refuse))
    Controller(login.kubernetes.open(), node, login.network, lambda _: asyncio.sleep(0), job.id).advance()
    job.state = "COMPLETED"
    assert (login.status().state, login.status().reason, login.controllers()) == ("Pending", "NotFromANode", [])
    (notice,) = login.command()
    assert "has waited for this command" in notice and login.slurm.jobs[2].released


def test_an_edit_that_meets_a_dead_hosts_lease_is_left_to_a_job(login):
    async def sleep(seconds):
        login.world.seconds += 1

    login.command(run_manifest(suspend=True))
    holder = {"host": "elsewhere", "pid": 1, "until": str(login.world.now() + timedelta(seconds=80))}
    login.store.records.update("controller", lambda memory: memory | {"holder": holder})
    login.store.apply(run_manifest())
    Controller(login.store, Client(login.slurm), login.network, sleep).advance()
    assert (login.slurm.jobs, login.controllers()) == ({}, [("", 120)])


@pytest.mark.parametrize("record", ["controller", "profile", "finetuneruns/default/other"])
def test_a_damaged_record_holds_up_no_run(login, record):
    login.command(run_manifest(), run_manifest("other", suspend=True))
    for file in (login.store.records.folder / record).glob("*.json"):
        file.write_text("{")
    assert len(login.command()) == record.startswith("finetune")
    login.until(lambda: login.status().state == "Succeeded")
    assert Lease(login.kubernetes.open()).memory.inputs


def test_the_controllers_job_inherits_only_what_starts_it(login, monkeypatch):
    for name in ("HF_TOKEN", "SBATCH_GRES", "SLURM_MEM_PER_CPU", "PYTHONPATH"):
        monkeypatch.setenv(name, "given")
    request = controller_request(login.store)
    assert [name for name, value in request.environment.items() if "given" in value] == ["PYTHONPATH"]
    assert request.environment["PYTHONPATH"].startswith("/") and (request.gpus, request.cpus_per_task) == (0, 1)
