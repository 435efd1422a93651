"""That the self-test finds planted faults, and survives them. tests/gpu runs its cases on sound code."""

import json
from types import SimpleNamespace
from typing import get_args

import pytest

from slurmtune_api.job_spec import selftest_seconds
from slurmtune_api.recipe import Method
from slurmtune_api.units import GIB
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.stages.selftest import jobs
from slurmtune_trainer.stages.selftest.cases import CASES, Case, NotPossibleError
from slurmtune_trainer.stages.selftest.results import CaseResult, Gpu, Host, SelfTest
from slurmtune_trainer.stages.selftest.table import table
from support.selftest import local_suite

MIXTURE = SimpleNamespace(unshardable=None, spreadable_experts=16)
LORA = Case("dense", "lora")


def test_the_cases_cover_each_model_by_each_method_and_follow_their_reference():
    assert {(case.family, case.method) for case in CASES if case == case.reference} == {
        (family, method) for family in ("dense", "mixture", "hybrid") for method in get_args(Method)
    }
    assert {case.what for case in CASES} == set(get_args(Case.__annotations__["what"]))
    assert {case.checkpointing for case in CASES} == {None, "whole", "selective"}
    assert len({case.name for case in CASES}) == len(CASES)
    for index, case in enumerate(CASES):
        assert case.what == "optimizations" or case.reference in CASES[: index + 1]


@pytest.mark.parametrize(
    ("what", "ranks", "nodes", "expected"),
    [
        ("ddp", 1, 1, Mesh()),
        ("fsdp", 1, 1, "2 or more"),
        ("fsdp", 3, 2, Mesh(1, 3)),
        ("hsdp", 2, 2, "4 or more"),
        ("hsdp", 8, 1, Mesh(2, 4)),
        ("hsdp", 4, 4, Mesh(2, 2)),
        ("hsdp", 32, 4, Mesh(4, 8)),
        ("ep", 3, 1, "do not divide"),
        ("ep", 6, 1, Mesh(1, 6, 2)),
        ("ep", 32, 4, Mesh(1, 32, 16)),
        ("hsdp+ep", 16, 2, Mesh(2, 8, 8)),
    ],
)
def test_a_layout_gets_the_mesh_that_the_gpus_allow(what, ranks, nodes, expected):
    if isinstance(expected, Mesh):
        assert Case("mixture", "full", what).mesh(ranks, nodes, MIXTURE) == expected
    else:
        with pytest.raises(NotPossibleError, match=expected):
            Case("mixture", "full", what).mesh(ranks, nodes, MIXTURE)


@pytest.mark.parametrize(("text", "seconds"), [("train=300", 300), ("true", None), ("train=-1", None), ("", None)])
def test_the_annotation_asks_for_the_self_test(text, seconds):
    assert selftest_seconds(text) == seconds


@pytest.mark.parametrize(("seconds", "hangs", "tried"), [(1, False, 1), (35, False, 3), (35, True, 4)])
def test_cases_that_find_no_time_are_named_and_a_hang_takes_none_from_them(monkeypatch, seconds, hangs, tried):
    suite = SimpleNamespace(results=SelfTest(), hung_seconds=0, now=0)

    def check(case):
        hung = 240 * (hangs and case == CASES[2])
        suite.hung_seconds, suite.now = suite.hung_seconds + hung, suite.now + (hung or 10)
        suite.results.cases.append(result := CaseResult(name=case.name, seconds=hung or 10))
        return result

    suite.check = check
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: suite.now))
    jobs.run_cases(suite, CASES[:5], seconds, lambda _: None)
    assert [case.result for case in suite.results.cases] == ["ok"] * tried + ["skipped"] * (5 - tried)
    assert table(suite.results)[-1].endswith(", ".join(case.name for case in CASES[tried:5]))


def test_the_table_has_speed_mfu_and_both_memories():
    host = Host(node="a", gpu=Gpu(name="NVIDIA H100", memory_bytes=80 * GIB, has_bf16=True))
    case = CaseResult(
        name="dense lora ddp", tokens_per_second=123456, mfu=0.41, planned_bytes=8 * GIB, peak_bytes=9 * GIB
    )
    case.note("warning", "took more")
    head, _, row, problem = table(SelfTest(hosts=[host, host], teraflops=989, cases=[case]))
    assert "2 x NVIDIA H100" in head and "989 TFLOP/s" in head
    assert " ".join(row.split()) == "WARNING dense lora ddp 123,456 41% 8.0 GiB 9.0 GiB"
    assert problem.strip() == "took more"


def with_faults(monkeypatch, folder, ranks, faults, **options):
    monkeypatch.setenv("FAULTS", json.dumps({case.name.replace(" ", "-"): fault for case, fault in faults.items()}))
    return local_suite(folder, ranks, module="support.faulty_worker", **options)


@pytest.mark.slow
def test_wrong_results_fail_their_case(tmp_path, monkeypatch):
    resumed, whole = LORA._replace(resumed=True), LORA._replace(checkpointing="whole")
    optimizations, full = LORA._replace(what="optimizations"), Case("dense", "full")
    faults = {resumed: "forget", whole: "double", optimizations: "chunk", full: "idle"}
    with with_faults(monkeypatch, tmp_path, 1, faults) as suite:
        assert suite.check(LORA).result == "ok"
        problems = {case: suite.check(case).problems for case in faults}
    assert suite.results.summary() == "of 5 cases, 4 failed, 1 passed"
    assert "gradient norm 0," in problems[resumed][0] and problems[resumed][0].endswith("(over 0.01)")
    assert "gradient norm 1 (over" in problems[whole][0]
    assert [problem.partition(":")[0] for problem in problems[optimizations]] == ["chunkedLoss"]
    assert "learned nothing" in problems[full][0]


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("fault", "problem", "trace"),
    [
        ("crash", "RuntimeError: planted fault", "in crash"),
        ("die", "died of the signal SIGKILL", "Rank 1"),
        ("hang", "No progress for 40 seconds", "faulty_worker.py"),
    ],
)
def test_a_rank_that_fails_hides_no_later_case(tmp_path, monkeypatch, fault, problem, trace):
    with with_faults(monkeypatch, tmp_path, 2, {LORA: fault}, hang_seconds=40) as suite:
        failed, later = suite.check(LORA), suite.check(LORA._replace(what="fsdp"))
    assert failed.result == "failed" and problem in failed.problems[0] and trace in failed.trace
    assert fault == "hang" or failed.problems[0].startswith("Rank 1")
    assert later.problems == ["there is no unbroken ddp run to compare it with"]
    assert later.findings[0].startswith("held-out loss")
