"""Limits, and what is counted for each namespace."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from slurmtune_api.exits import Exit
from slurmtune_api.status import RunStatus
from slurmtune_api.tenancy import Limits
from slurmtune_operator.admission import Admission
from slurmtune_operator.metrics.counters import Counters
from slurmtune_operator.metrics.gauges import MOST_RUNS_WITH_SERIES, Gauges
from slurmtune_operator.ports import Key
from slurmtune_operator.run.observe import is_ours
from slurmtune_operator.slurm.protocol import NotYetError, SlurmJob
from support.objects import a_run
from support.scenario import training


def limited(**limits):
    return {"tenants": [{"namespace": "default", "user": "tuner", "limits": limits}]}


def test_a_tenants_ceiling_is_a_budget_that_only_the_admin_can_raise():
    scenario = training(limited(maxRunGpuHours=2), budget={"gpuHours": 50})
    assert scenario.job_spec.budget_seconds == 7200
    assert scenario.exits(Exit.BUDGET_SPENT, 7190).headline == ("Suspended", "BudgetSpent")
    assert "maxRunGpuHours" in scenario.status.message
    scenario.profile.spec.tenants[0].limits.max_run_gpu_hours = 3
    assert scenario.look().job_spec.budget_seconds == pytest.approx(3610, abs=1)
    assert training(limited(maxRunGpuHours=2), budget={"gpuHours": 1}).job_spec.budget_seconds == 3600


def test_a_directory_may_spell_the_user_otherwise():
    scenario = training({"tenants": [{"namespace": "default", "user": "Ana.B@corp.example"}]})
    seen = SlurmJob(scenario.job.id, scenario.job.name, "ana.b", "RUNNING", scenario.now)
    assert is_ours(scenario.job, seen)
    assert not is_ours(scenario.job, replace(seen, user="ana"))


class NoOthers:
    async def all(self, _kind, _namespace):
        return []


HOLDING = training().status


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3), max_size=8), st.integers(1, 4), st.randoms())
def test_limits_are_never_exceeded_and_every_run_is_woken_for_its_turn(demands, max_jobs, chance):
    limits, woken, holding = Limits(max_gpus=4, max_jobs=max_jobs), set(), {}
    admission = Admission(NoOthers(), woken.add)
    left = {Key("default", f"run-{number}"): list(jobs) for number, jobs in enumerate(demands)}

    async def one_pass(key):
        run = a_run()
        run.metadata.name = key.name
        run.metadata.creation_timestamp = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=int(key.name[4:]))
        if left[key] and key not in holding:
            run.status = RunStatus(reason="TenantLimit")
            with suppress(NotYetError):
                await admission.claim(run, limits, left[key][0])
                holding[key] = left[key].pop(0)
        if key in holding:
            run.status = HOLDING.model_copy(
                update={"jobs": [HOLDING.jobs[-1].model_copy(update={"gpus": holding[key]})]}
            )
        admission.observe(key, run)

    async def play():
        woken.update(left)
        while woken or holding:
            key = chance.choice(sorted(woken | holding.keys()))
            if key not in woken:
                del holding[key]
            woken.discard(key)
            await one_pass(key)
            assert sum(holding.values()) <= 4 and len(holding) <= max_jobs

    asyncio.run(play())
    assert not any(left.values())


def stepped(first, step):
    usage = {"firstStep": first, "firstStepAt": 0, "lastStepAt": 0, "stepSeconds": 10 * (step - first)}
    return {"progress": {"step": step, "totalSteps": 999}, "usage": usage}


def test_hours_cost_waits_and_interruptions_are_counted_once():
    registry, scenario = CollectorRegistry(), training({"gpus": {"pricePerHour": 3}}, resources={"gpus": 4})
    counters, started = Counters(registry), {"start_time": scenario.now + timedelta(seconds=90)}
    # The first job gets to step 170, and the next goes on from 90: 900 of its 1,800 seconds were of use.
    for facts in [
        ("RUNNING", 900, stepped(0, 80)),
        ("NODE_FAIL", 1800, stepped(0, 170)),
        *[("RUNNING", 900, stepped(90, 99))] * 2,
    ]:
        before = scenario.status
        counters.stored("default", before, scenario.sees(*facts, **started).status)

    def value(name, **labels):
        return registry.get_sample_value(f"slurmtune_{name}", {"namespace": "default", **labels})

    assert [job.lost_gpu_hours for job in scenario.status.jobs] == [None, 1, None]
    assert (value("gpu_hours_total"), value("cost_total"), value("lost_gpu_hours_total")) == (3, 9, 1)
    assert [value("interruptions_total", reason=reason) for reason in ("NodeFailure", "Preempted")] == [1, 0]
    assert (value("queue_wait_seconds_count", stage="train"), value("queue_wait_seconds_sum", stage="train")) == (
        2,
        180,
    )


def test_only_the_leader_shows_runs_and_only_so_many_that_train_have_series():
    gauges, live = Gauges(lambda: 0), {"loss": 1.5, "gpuUtilization": 0.9, "powerWatts": 700}
    for number in range(2 * MOST_RUNS_WITH_SERIES):
        gauges.on_event(Key("a", str(number)), {"state": "Training", "progress": live})
    gauges.on_event(Key("a", "0"), {"state": "Succeeded", "progress": live})
    gauges.on_event(Key("a", "1"), None)
    assert [family.name for family in gauges.collect()] == ["slurmtune_leader"]
    gauges.is_leader = True
    found = {family.name.removeprefix("slurmtune_"): family.samples for family in gauges.collect()}
    assert {sample.labels["state"]: sample.value for sample in found["runs"] if sample.value} == {
        "Training": 998,
        "Succeeded": 1,
    }
    assert len(found["run_power_watts"]) == len(found["run_gpu_utilization"]) == MOST_RUNS_WITH_SERIES
    assert not {"0", "1"} & {sample.labels["run"] for sample in found["run_loss"]}
