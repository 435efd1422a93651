"""What the operator decides for an endpoint."""

import asyncio

import pytest

from slurmtune_api.exits import Exit
from slurmtune_api.report import read_report
from slurmtune_api.status import Note
from slurmtune_operator.endpoint.exposure import Exposure
from slurmtune_operator.ports import Address
from slurmtune_operator.run.workloads import behavior_of
from slurmtune_operator.slurm.protocol import SlurmJob
from support.objects import a_run, an_endpoint
from support.scenario import FINGERPRINT, Scenario, succeeded, training

ADDRESS = Address("10.0.0.7", 18001)


def prepared(parent=None, **spec):
    scenario = Scenario(parent=parent or succeeded(), subject=an_endpoint(**spec))
    return scenario.exits(Exit.DONE, next="serve", base="org/model")


def serving(**spec):
    scenario = prepared(**spec)
    scenario.probe = ADDRESS
    scenario.sees("RUNNING", 60, {"port": ADDRESS.port}).probe = None
    return scenario


def test_it_waits_for_its_run_and_serves_only_once_it_answers():
    scenario = Scenario(parent=training(), subject=an_endpoint(resources={"gpus": 2}))
    assert (scenario.headline, scenario.status.jobs) == (("Pending", "WaitingForRun"), [])
    scenario.parent = succeeded()
    assert scenario.look().job_spec.serving.runs == {"run": f"/home/tuner/runs/default/run/{FINGERPRINT}"}
    assert scenario.exits(Exit.DONE, next="serve", base="org/model").headline == ("Queued", None)
    assert (scenario.request.gpus, scenario.request.tasks) == (2, 1)
    scenario.probe = Note(reason="NoAnswer", message="")
    assert (scenario.sees("RUNNING").headline, scenario.status.address) == (("Starting", "NoAnswer"), None)
    scenario.probe = ADDRESS
    assert scenario.sees("RUNNING").headline == ("Serving", None)
    assert (scenario.status.address, scenario.status.models) == ("10.0.0.7:18001", ["run", "org/model"])


@pytest.mark.parametrize("state", ["PREEMPTED", "TIMEOUT", "NODE_FAIL"])
def test_a_job_that_has_served_is_replaced_however_often(state):
    scenario = serving()
    for _ in range(60):
        scenario.sees(state, 60, {"port": ADDRESS.port})
    assert (scenario.status.state, scenario.job.attempt, scenario.status.address) == ("Queued", 61, None)


def test_it_serves_the_old_result_while_its_run_retrains_and_then_follows():
    scenario = serving()
    scenario.parent.edit(training={"seed": 1}).look()
    assert scenario.sees("RUNNING").action is None
    scenario.parent.finishes("done", fingerprint="b" * 16)
    assert type(scenario.sees("RUNNING").action).__name__ == "AskToStop"
    assert scenario.exits(Exit.STOPPED).job_spec.serving.runs["run"].endswith("b" * 16)


def test_an_idle_one_says_how_to_wake_it_and_a_new_result_does_not():
    scenario = serving().exits(Exit.IDLE, 3600)
    assert (scenario.headline, scenario.status.gpu_hours) == (("Suspended", "Idle"), 1)
    assert "slurmtune rerun fte/endpoint" in scenario.status.message
    scenario.parent.edit(training={"seed": 1}).look().finishes("done", fingerprint="b" * 16)
    assert scenario.look().headline == ("Suspended", "Idle")
    assert scenario.annotate("rerun", "1").look().headline == ("Preparing", None)


def test_its_budget_bounds_its_job_and_lasts_over_its_life():
    scenario = serving(budget={"gpuHours": 2})
    assert scenario.job_spec.budget_seconds == 7200
    assert scenario.exits(Exit.BUDGET_SPENT, 7200).headline == ("Suspended", "BudgetSpent")
    assert scenario.edit(budget={"gpuHours": 3}).look().exits(Exit.DONE, next="serve").job_spec.budget_seconds == 3600


def test_its_placement_reaches_slurm_and_suspending_ends_its_job():
    placement = {"scheduling": {"qos": "low"}, "resources": {"timeLimit": "2h", "cpusPerGpu": 3}, "retries": 0}
    scenario = serving(**placement, env=[{"name": "A", "value": "1"}])
    request = scenario.request
    assert (request.scheduling.qos, request.time_limit_minutes, request.cpus_per_task) == ("low", 120, 3)
    assert scenario.job_spec.variables == ["A", "SLURMTUNE_API_KEY"]
    assert scenario.edit(suspend=True).sees("RUNNING").exits(Exit.STOPPED).headline == ("Suspended", "Suspended")
    assert serving(**placement).exits(Exit.CRASHED).headline == ("Failed", "Crashed")


def test_a_service_that_kubernetes_refuses_keeps_a_job_from_starting():
    class Refusing:
        async def route(self, endpoint, address):
            raise PermissionError("over quota")

    scenario = Scenario(subject=an_endpoint())
    scenario.parent, scenario.probe = succeeded(), asyncio.run(Exposure(Refusing(), None).sync(scenario.run, None))
    assert (scenario.look().headline, scenario.status.jobs) == (("Pending", "ServiceRefused"), [])


def test_runs_on_different_base_models_are_refused_before_they_end():
    endpoint, runs = an_endpoint(runs=["a", "b"]), {"a": a_run(), "b": a_run(model={"source": "org/other"})}
    note = behavior_of(endpoint).why_not_servable(runs, endpoint.status.work)
    assert "a starts from org/model and b from org/other" in note.message


def test_a_report_chooses_neither_the_host_nor_a_port_of_the_nodes_own():
    class World:
        probed = []

        def client(self, _):
            return self

        async def node_address(self, node):
            return f"address-of-{node}"

        async def find(self, host, port, job):
            self.probed.append((host, port))

        async def route(self, endpoint, address):
            assert address is None

    scenario, comment = prepared(), '{"port": 18001, "host": "elsewhere", "failure": {"node": "elsewhere"}}'
    seen = SlurmJob(1, scenario.job.name, "tuner", "RUNNING", scenario.now, comment=comment, nodes="node1")
    assert asyncio.run(Exposure(World(), World()).sync(scenario.run, seen)).reason == "NoAnswer"
    assert (World.probed, read_report('{"port": 22}').port) == ([("address-of-node1", 18001)], None)
