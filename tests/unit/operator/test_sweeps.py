"""What a sweep decides. tests/simulation has its crashes, and tests/e2e a real one."""

import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from slurmtune_api.exits import Exit
from slurmtune_api.results import Progress
from slurmtune_cli.cluster import sweep_page
from slurmtune_cli.cluster.views import view
from slurmtune_operator.sweep.early_stopping import why_behind
from slurmtune_operator.sweep.grid import points
from support.browser import in_browser
from support.objects import a_sweep, run_manifest
from support.sweeps import Sweep

RATES = [1e-5, 1e-4, 1e-3, 1e-2]


def over(**lists):
    return [{"path": path.replace("_", "."), "values": values} for path, values in lists.items()]


def test_runs_are_named_after_their_values():
    parameters = [*over(training_learningRate=[1e-5, 0.002], lora_rank=[8]), *over(**{"datasets[0].share": [0.5]})]
    found = points(a_sweep(parameters=parameters))
    assert [point.name for point in found] == [f"sweep-share-0.5-rank-8-lr-{rate}" for rate in ("1e-05", "0.002")]
    assert (found[1].spec.training.learning_rate, found[1].spec.lora.rank) == (0.002, 8)


@given(st.lists(st.text(max_size=200) | st.integers() | st.lists(st.booleans()), min_size=1, unique_by=str))
def test_any_values_give_distinct_names_that_kubernetes_takes(values):
    names = [point.name for point in points(a_sweep(name="s" * 63, parameters=over(lora_overrides_x=values)))]
    labels = [label for name in names for label in name.split(".")]
    assert len(set(names)) == len(values) and max(map(len, names)) <= 100
    assert all(label[0].isalnum() and label[-1].isalnum() and label.isascii() for label in labels)


INVALID = {
    "a typo": ({"parameters": over(training_learningrate=[1])}, "training.learningrate = 1 is wrong"),
    "snake case": ({"parameters": [{"path": "training.learning_rate", "values": [1]}]}, "write learningRate"),
    "a value": ({"parameters": over(lora_rank=[8], training_batchSize=[4, 0])}, "parameter training.batchSize = 0 "),
    "a combination": ({"parameters": over(resources_gpus=[1], resources_nodes=[2])}, "nodes cannot exceed gpus"),
    "no such item": ({"parameters": over(**{"datasets[1].share": [0.5]})}, "no such place"),
    "into a text": ({"parameters": over(model_source_x=[1])}, "no such place"),
    "a value twice": ({"parameters": over(lora_rank=[8, 8])}, "lora.rank lists a value twice"),
    "one field twice": ({"parameters": over(lora_rank=[8], lora=[{}])}, "lora.rank and lora set the same"),
    "too large": ({"parameters": over(lora_rank=[*range(1, 41)], retries=[*range(26)])}, "1,040 runs (40 of lora.rank"),
    "over maxRuns": ({"maxRuns": 1}, "may have 1."),
    "the QoS": ({"parameters": over(scheduling_qos=["a"]), "qos": {"a": 1}}, "the sweep's own"),
    "other losses": ({"parameters": over(dpo_beta=[1, 2]), "earlyStopping": True}, "dpo.beta changes"),
    "other parents": ({"parameters": over(model_fromRun=["a", "b"]), "earlyStopping": True}, "model.fromRun changes"),
    "one repository": ({"template": {"output": {"hub": {"repo": "a/b"}}}}, "would overwrite a/b"),
    "a value that is not drawn": (
        {"parameters": over(lora_rank=[*range(1, 99), "x"]), "search": "random", "maxRuns": 1},
        'lora.rank = "x"',
    ),
}


@pytest.mark.parametrize(("spec", "words"), INVALID.values(), ids=INVALID)
def test_a_mistake_is_refused_before_any_run_is_made(spec, words):
    sweep = Sweep(**spec)
    assert (sweep.headline, sweep.runs) == (("Failed", "InvalidSweep"), {})
    assert words in sweep.status.message


def test_a_random_search_follows_its_seed_and_keeps_what_it_has_begun():
    def drawn(seed):
        return [point.name for point in points(a_sweep(**spec, seed=seed))]

    spec = {"parameters": over(lora_rank=[*range(1, 100)], retries=[*range(99)]), "search": "random", "maxRuns": 3}
    assert drawn(1) == ["sweep-rank-14-retries-83", "sweep-rank-76-retries-25", "sweep-rank-50-retries-44"] != drawn(2)
    sweep = Sweep(**spec, seed=1).completes()
    sweep.edit(parameters=over(lora_rank=[*range(1, 200)], retries=[*range(99)]), maxRuns=4)
    assert (list(sweep.runs)[:3], len(sweep.active)) == (drawn(1), 1)


def test_one_run_prepares_first_and_then_so_many_go_at_once():
    sweep = Sweep(RATES, maxParallel=3)
    assert len(sweep.runs) == 1
    assert (len(sweep.prepares().runs), sweep.status.runs.waiting) == (3, 1)
    assert len(sweep.finishes(sweep[1]).active) == 3


def test_the_qos_get_their_shares_of_all_runs_and_of_those_at_once():
    sweep, most = Sweep([rate / 10 for rate in range(1, 9)], qos={"high": 0.25, "low": 0.75}), Counter()
    while sweep.prepares().active:
        most |= Counter(scenario.request.scheduling.qos for scenario in sweep.active)
        sweep.finishes(sweep.active[-1])
    assert most == {"high": 1, "low": 3}
    assert Counter(one.run.spec.scheduling.qos for one in sweep.runs.values()) == {"high": 2, "low": 6}


@pytest.mark.parametrize("objective", ["loss", "accuracy"])
def test_the_best_has_succeeded_and_passed_its_gate(objective):
    gate = {"evaluation": {"gate": [{"metric": "loss", "min": 0.2}]}}
    sweep = Sweep(RATES, gate, objective=objective).prepares()
    sweep[3].exits(Exit.LOSS_NOT_FINITE, 1800)
    for index, loss in enumerate([0.9, 0.5, 0.1]):
        sweep.finishes(sweep[index], loss)
    assert (sweep.headline, sweep.status.best) == (("Succeeded", None), sweep[1].run.metadata.name)
    assert [place.reason for place in sweep.status.leaderboard] == [None, None, "GateFailed", "LossNotFinite"]
    assert (sweep.status.gpu_hours, sweep.status.runs.failed, sweep.status.display.runs) == (3.5, 2, "2/4")


def test_an_objective_that_the_rows_cannot_give_is_checked_in_prepare():
    assert [rule.metric for rule in Sweep(objective="validCalls")[0].job_spec.evaluation.gate] == ["validCalls"]


def test_a_mistake_that_all_share_stops_it_after_one_prepare_until_it_is_mended():
    sweep = Sweep(RATES)
    sweep[0].exits(Exit.WRONG_INPUT, reason="DatasetNotFound", message="There is no /data.jsonl.")
    assert (sweep.look().headline, len(sweep.runs)) == (("Failed", "DatasetNotFound"), 1)
    assert "3 skipped" in sweep.status.message and "no /data.jsonl" in sweep.status.message
    sweep.edit(template=run_manifest(datasets=[{"source": "/right.jsonl"}])["spec"])
    assert (len(sweep.active), sweep.completes().status.runs.succeeded) == (1, 4)


def test_a_mistake_in_one_value_skips_only_the_runs_that_have_it():
    sweep = Sweep(parameters=over(model_source=["org/typo", "org/model"], lora_rank=[8, 16]))
    sweep[0].exits(Exit.WRONG_INPUT, reason="ModelNotFound")
    counts = sweep.look().completes().status.runs
    assert (sweep.headline, counts.failed, counts.skipped, counts.succeeded) == (("Succeeded", None), 1, 1, 2)


def test_a_new_value_starts_only_its_run_and_a_removed_one_keeps_its_hours():
    sweep = Sweep(RATES[:2]).completes()
    sweep.edit(parameters=over(training_learningRate=RATES[1:3]), template=run_manifest(retries=1)["spec"])
    assert [len(scenario.status.jobs) for scenario in sweep.runs.values()] == [3, 1]
    assert (sweep.completes().status.gpu_hours, sweep.status.runs.total) == (3, 2)


def test_the_budget_is_shared_out_and_what_a_run_leaves_goes_to_the_next():
    sweep = Sweep(RATES, maxParallel=2, budget={"gpuHours": 10}).prepares()
    assert [scenario.job_spec.budget_seconds / 3600 for scenario in sweep.active] == [5, 5]
    sweep.finishes(sweep[0], hours=2)
    assert sweep[2].job_spec.budget_seconds / 3600 == 3
    sweep[2].exits(Exit.BUDGET_SPENT, 3 * 3600)
    sweep.look().finishes(sweep[1], hours=4.9975)
    assert (sweep.headline, len(sweep.runs), sweep.status.gpu_hours) == (("Suspended", "BudgetSpent"), 3, 9.9975)
    assert sweep.edit(budget={"gpuHours": 30}).completes().headline == ("Succeeded", None)


def test_a_run_does_not_start_beside_others_with_too_little_to_finish():
    sweep = Sweep(RATES, maxParallel=2, budget={"gpuHours": 10}).prepares()
    assert len(sweep.finishes(sweep[0], hours=4).runs) == 2
    assert sweep.finishes(sweep[1], hours=2)[2].job_spec.budget_seconds == 4 * 3600


@pytest.mark.parametrize("before", [{}, {"gpuHours": 100}])
def test_a_lower_budget_is_taken_from_the_runs_under_way(before):
    sweep = Sweep(budget=before).prepares().edit(budget={"gpuHours": 2})
    assert [scenario.run.spec.budget.gpu_hours for scenario in sweep.active] == [1, 1]


def test_a_run_that_is_stopping_takes_its_part_of_a_cut():
    sweep = Sweep(RATES[:3], budget={"gpuHours": 30}).prepares()
    sweep.edit(budget={"gpuHours": 9}, parameters=over(training_learningRate=RATES[:2]))
    assert [scenario.run.spec.budget.gpu_hours for scenario in sweep.active] == pytest.approx([3, 3, 3], abs=1e-5)


def test_with_no_budget_left_a_rerun_and_a_new_objective_keep_the_best():
    sweep = Sweep().completes().edit(budget={"gpuHours": 1})
    sweep.subject.metadata.annotations["slurmtune.dev/rerun"] = "1"
    while sweep.look().active:
        sweep.active[0].finishes("done")
    assert sweep.headline == ("Succeeded", None) and sweep.edit(objective="accuracy").status.best
    assert [len(scenario.status.jobs) for scenario in sweep.runs.values()] == [4, 4]


def test_a_new_parameter_keeps_the_runs_that_had_its_value_all_along():
    sweep = Sweep(RATES[:2]).completes().edit(parameters=over(training_learningRate=RATES[:2], lora_rank=[16, 32]))
    assert [name.removeprefix("sweep-") for name in sweep.runs] == [
        "lr-1e-05",
        "lr-0.0001",
        "rank-32-lr-1e-05",
        "rank-32-lr-0.0001",
    ]
    assert (sweep.completes().status.gpu_hours, sweep.status.runs.succeeded) == (4, 4)


def test_a_run_that_waits_for_its_parent_holds_up_no_other_and_a_doubtful_ranking_says_so():
    sweep = Sweep(parameters=over(model=[{"fromRun": "later"}, {"source": "org/model"}]))
    assert [scenario.status.state for scenario in sweep.active] == ["Pending", "Preparing"]
    assert "one tokenizer" in sweep.status.message
    assert "different rows" in Sweep(parameters=over(data_maxLength=[64, 128])).status.message
    distilling = Sweep(template={"task": "distill"}, parameters=over(distill_maxNewTokens=[64, 128]))
    assert "teacher.kl compares only" in distilling.status.message


def test_the_templates_budget_limits_each_run():
    sweep = Sweep(RATES[:1], {"budget": {"gpuHours": 4.1}}, budget={"gpuHours": 10}).prepares()
    sweep[0].exits(Exit.BUDGET_SPENT, sweep[0].job_spec.budget_seconds - 60)
    assert (sweep.look().headline, sweep.status.runs.stopped) == (("Suspended", "BudgetSpent"), 1)
    assert "template.budget" in sweep.status.message


def test_suspending_stops_every_run_and_resuming_goes_on():
    sweep = Sweep().prepares().edit(suspend=True)
    assert sweep.headline == ("Running", "Stopping")
    for scenario in sweep.active:
        scenario.sees("RUNNING").exits(Exit.STOPPED)
    assert sweep.look().headline == ("Suspended", "Suspended")
    assert [scenario.job.attempt for scenario in sweep.edit(suspend=False).active] == [2, 2]


def test_a_name_that_another_run_has_is_left_alone():
    sweep = Sweep(taken={"sweep-lr-0.0001"}).completes()
    assert (sweep.headline, list(sweep.runs)) == (("Pending", "NameTaken"), ["sweep-lr-0.001"])


def progress(*losses, steps=100):
    curve = [[steps // 10 * (index + 1), loss] for index, loss in enumerate(losses)]
    return Progress(step=curve[-1][0], total_steps=steps, holdout_curve=curve, curve=list(losses))


LEARNERS = [progress(3, 2, 1, 1), progress(4, 2, 2, 1, steps=50)]
MEDIAN_RULE = {
    "behind": (progress(4, 4, 4), LEARNERS, True),
    "ahead of the others, and still behind them": (progress(4, 4, 4, 4, 4, 3), LEARNERS, True),
    "too early": (progress(9, 9), LEARNERS, False),
    "nearly done": (progress(*[4] * 9), LEARNERS, False),
    "one other": (progress(4, 4, 4), LEARNERS[:1], False),
    "others not as far": (progress(4, 4, 4), [progress(1, 1)] * 2, False),
    "better than their average so far": (progress(4, 3, 2.2), LEARNERS, False),
    "as good as equal": (progress(2.01, 2.01, 2.01), [progress(2, 2, 2)] * 2, False),
}


@pytest.mark.parametrize(("own", "others", "stops"), MEDIAN_RULE.values(), ids=MEDIAN_RULE)
def test_the_median_rule(own, others, stops):
    assert bool(why_behind(own, map(Progress.holdout_by_share, others))) == stops


@given(st.lists(st.lists(st.floats(0, 10), min_size=1, max_size=10), min_size=3, max_size=6))
def test_the_run_with_the_lowest_loss_is_never_stopped(curves):
    leader, *others = sorted(curves, key=min)
    assert not why_behind(progress(*leader), [progress(*curve).holdout_by_share() for curve in others])


def stopped_early():
    sweep = Sweep(RATES[:3], earlyStopping=True).prepares()
    for scenario, seen in zip(sweep.active, [progress(4, 4, 4), *LEARNERS], strict=True):
        scenario.sees("RUNNING", 60, {"progress": seen})
    assert [scenario.run.spec.suspend for scenario in sweep.look().active] == [True, False, False]
    sweep[0].sees("RUNNING", 60).exits(Exit.STOPPED, 60)
    return sweep.completes()


def test_a_run_that_was_stopped_early_goes_on_if_that_is_turned_off():
    sweep = stopped_early()
    assert (sweep.headline, sweep.status.leaderboard[-1].reason) == (("Succeeded", None), "StoppedEarly")
    assert sweep.edit(earlyStopping=False).active == [sweep[0]]


def test_the_leaderboard_and_the_page_show_every_run(tmp_path):
    sweep, console = stopped_early(), Console(file=io.StringIO(), width=100)
    console.print(view(sweep.subject))
    assert console.file.getvalue().split()[-4:] == ["sweep-lr-1e-05", "1e-05", "StoppedEarly", "0.017"]
    page = sweep_page.render(sweep.subject, [scenario.run for scenario in sweep.runs.values()])
    assert (page.count("<polyline"), page.count("<circle")) == (2 * 3, 2)

    hostile = Sweep(parameters=over(lora_overrides_x=["<script>alert(1)</script>", "<img src=x>" * 30])).completes()
    seen = in_browser(sweep_page.render(hostile.subject, [one.run for one in hostile.runs.values()]), tmp_path)
    assert (seen["overflow"], seen["requests"], {"script", "img"} & set(seen["tags"])) == (0, 0, set())
