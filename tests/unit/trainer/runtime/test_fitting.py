"""Whatever a run measures, its report fits a Comment, and the operator reads what the gate needs."""

import json
import random
import string

import pytest

from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.headline import headline
from slurmtune_api.report import Report, read_report
from slurmtune_api.results import BUILT_IN_METRICS, DataSummary, Plan, Progress, Scores
from slurmtune_api.score_table import ScoreTable
from slurmtune_trainer.launcher import channel
from slurmtune_trainer.launcher.rank_monitor import RankMonitor
from slurmtune_trainer.runtime.fitting import fitting_sender


def a_name(chance):
    return "".join(chance.choices(string.ascii_letters, k=40))


def fullest_evaluation(chance):
    graders, tasks, datasets = ([a_name(chance) for _ in range(count)] for count in (8, 4, 4))
    subjects = chance.sample([(dataset, grader) for dataset in datasets for grader in graders], 16)
    return Evaluation(
        graders=[{"name": name, "type": "exact"} for name in graders],
        benchmarks=[{"task": task} for task in tasks],
        datasets=[{"name": name, "source": "/rows"} for name in datasets],
        gate=[
            {"dataset": dataset, "metric": name, "min": 0.2, "better": chance.random() < 0.2}
            for dataset, name in subjects
        ],
        objective=tasks[-1],
    )


def scores_of(chance, evaluation, built_in=BUILT_IN_METRICS, most=10**6):
    def share():
        return round(chance.random(), 4)

    def part(tasks):
        graders = [grader.name for grader in evaluation.graders]
        names = [*built_in, *graders, *tasks]

        def side():
            return {name: share() for name in built_in} | {
                "loss": round(20 * share(), 4),
                "graders": {name: share() for name in graders},
                "benchmarks": {name: share() for name in tasks},
                "failedMarks": {name: chance.randint(1, most // 9) for name in graders},
                "cappedAnswers": chance.randrange(most),
                "intervals": {name: [share(), share()] for name in names},
            }

        verdicts = ["better", "worse", "unclear"]
        return {
            "base": side(),
            "tuned": side(),
            "changes": {
                name: {"difference": -share(), "interval": [-share(), -share()], "verdict": chance.choice(verdicts)}
                for name in names
            },
            "majority": share(),
            "rows": chance.randrange(most),
            "prompts": chance.randrange(most),
            "samples": {name: chance.randrange(most) for name in names},
            "headlineMetric": [*graders, "exactCalls"][0],
        }

    named = {name: part([]) for name in evaluation.dataset_names}
    return Scores(**part([benchmark.task for benchmark in evaluation.benchmarks]), datasets=named)


def a_report(chance, **fields):
    layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] + ["shared_expert_gate"]
    sizes = dict.fromkeys(["memoryPerGpuGiB", "checkpointGiB", "storageGiB", "estimatedGpuHours"], 1234.5)
    sizes["savings"] = ["packing", "lastLayer", "chunkedLoss", "fusedLora", "flashAttention"]
    sizes["skippedSavings"] = {"sharedPrefix": "each row draws its own dropout", "compiledLayers": "it has experts"}
    sizes["mesh"] = {"replicate": 128, "shard": 16, "experts": 16}
    why = (
        "DDP would wait for an all-reduce of 113.7 GiB, and be an estimated 132% slower. Every 16 GPUs hold a copy, "
        "which spares the network. Tokens travel to their experts, which need no gathering. 100% of the layers use "
        "selective checkpointing to fit."
    )
    counts = {name: chance.randrange(10**9) for name in DataSummary.model_fields.keys() - {"formats"}}
    curve = [round(3 * chance.random(), 2) for _ in range(24)]
    return Report(
        next="done",
        fingerprint=f"{chance.getrandbits(64):016x}",
        data=DataSummary(**counts, formats=chance.choices(["messages", "alpaca", "template"], k=32)),
        plan=Plan(
            strategy="fsdp", why=why, trainable_parameters=32762123264, trained_layers=layers, steps=5514, **sizes
        ),
        files=["adapter", "model", "report.html", "answers.jsonl"],
        scoring_gpus=0,
        progress=Progress(step=5514, total_steps=5514, loss=12.3456, holdout_loss=11.2345, curve=curve),
        **fields,
    )


@pytest.fixture
def delivered(capfd):
    """Through a rank's output, the launcher, and a job that recovers its report from the ledger."""

    def deliver(report, evaluation):
        send, monitor = (
            fitting_sender(lambda one: channel.send({"rank": 0, "node": "n" * 40} | one), evaluation),
            RankMonitor([]),
        )
        send({"report": report.model_dump(mode="json", include=report.model_fields_set, exclude_none=True)})
        for line in capfd.readouterr().out.splitlines(keepends=True):
            assert len(line) <= 1001 and not monitor.process_line(line)
        whole = {"v": 1, "final": True, "recovered": {"seconds": 123456.7, "exitCode": 0}} | monitor.report
        comment = packed(json.dumps(whole, separators=(",", ":")))
        assert len(comment) <= REPORT_BYTES
        read = read_report(comment)
        assert (read.next, read.fingerprint, read.files) == (report.next, report.fingerprint, report.files)
        return read, read.score_table and read.score_table.unpacked(evaluation)

    return deliver


@pytest.mark.parametrize("seed", range(8))
def test_the_fullest_run_keeps_its_headline_and_all_that_its_gate_and_its_sweep_read(delivered, seed):
    chance = random.Random(seed)
    evaluation = fullest_evaluation(chance)
    whole = scores_of(chance, evaluation, most=10 ** (3 + seed % 4))
    _, read = delivered(a_report(chance, scores=whole, warnings=[a_name(chance) * 9] * 5), evaluation)
    assert (headline(read), evaluation.breaches(read)) == (headline(whole), evaluation.breaches(whole))
    for dataset, metric in evaluation.required_scores:
        one, other = read.of(dataset), whole.of(dataset)
        assert (one.base.value(metric), one.tuned.value(metric)) == (
            other.base.value(metric),
            other.tuned.value(metric),
        )
        assert one.changes[metric] == other.changes[metric]


def test_a_usual_run_loses_nothing(delivered):
    chance, evaluation = random.Random(0), Evaluation(graders=[{"name": "answer", "type": "number"}])
    scores = scores_of(chance, evaluation, built_in=BUILT_IN_METRICS[:8], most=1000)
    report = a_report(chance, scores=scores, warnings=["datasets[0] has the fields id and source, which are left out."])
    read, read_scores = delivered(report, evaluation)
    assert (read_scores, read.warnings, read.progress, read.data) == (
        scores,
        report.warnings,
        report.progress,
        report.data,
    )


def test_warnings_give_way_to_the_plan_and_say_so(delivered):
    chance = random.Random(0)
    report = a_report(chance, warnings=[a_name(chance) * 2 + a_name(chance) for _ in range(30)])
    read, _ = delivered(report, Evaluation())
    *kept, rest = read.warnings
    assert (read.plan, kept, rest) == (report.plan, report.warnings[: len(kept)], f"The log has {30 - len(kept)} more.")
    assert kept


@pytest.mark.parametrize("rows", [[[0, 99, 1, 1]], [[-1, 0, 1, 1]], [[0]], [[0, 1, 1, 10**9]], [[0, 0.5, 1, 1]], []])
def test_a_forged_table_or_one_of_another_evaluation_gives_no_scores(rows):
    evaluation = Evaluation()
    table = next(ScoreTable.ever_smaller(scores_of(random.Random(0), evaluation), evaluation))
    assert table.unpacked(evaluation) and not table.unpacked(Evaluation(graders=[{"name": "new", "type": "exact"}]))
    assert table.model_copy(update={"rows": rows}).unpacked(evaluation) is None
