"""The cases of `slurmtune doctor --train`, on this machine's GPUs. Without one: two CPU ranks, in emulated bf16."""

import pytest
import torch

from slurmtune_trainer.stages.selftest import agreement
from slurmtune_trainer.stages.selftest.cases import CASES
from support.selftest import RESULTS, local_suite

GPUS = torch.cuda.device_count()
QUICK = 3  # so many run in `make test`
pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def suite(tmp_path_factory, pytestconfig):
    options = {"cuda": True} if GPUS else {"module": "support.bf16_worker"}
    with local_suite(tmp_path_factory.mktemp("selftest"), GPUS or 2, **options) as suite:
        if not GPUS:
            suite.tolerances, suite.compiles = agreement.BF16, True
        pytestconfig.stash[RESULTS] = suite.results
        yield suite


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name.replace(" ", "-"), marks=[pytest.mark.extended] * (index >= QUICK))
        for index, case in enumerate(CASES)
    ],
)
def test_case(suite, case):
    if case.what != "optimizations" and case != case.reference and not suite.has_tried(case.reference):
        suite.check(case.reference)  # as after -k
    result = suite.check(case)
    if result.result == "skipped":
        pytest.skip(result.problems[0])
    # The library refuses its backward pass on Hopper under Triton 3.4 to 3.7.0, and rows then run one by one.
    if result.result == "warning" and all("linearAttention" in warning for warning in result.problems):
        pytest.xfail(result.problems[0])
    # Where torch has no grouped product for the GPU, it loops over the experts on the host, which no graph can hold.
    has_experts = GPUS and case.family in ("mixture", "gpt-oss")
    if has_experts and result.result == "warning" and all("decodeGraph" in warning for warning in result.problems):
        pytest.xfail(result.problems[0])
    assert result.result == "ok", "\n".join([*result.problems, result.trace or ""])
