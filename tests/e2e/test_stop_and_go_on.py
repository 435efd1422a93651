"""spec.finish and a raised length, through the operator."""

import re
from pathlib import Path

import pytest

from support.tiny import assert_same_weights


@pytest.mark.extended
def test_a_run_is_finished_early_goes_on_and_is_made_longer_with_no_step_repeated(bench):
    training = {"maxSteps": 60, "batchSize": 2, "learningRate": 1e-3, "schedule": "constant", "warmupSteps": 3}
    spec = {"data": {"holdoutRows": 2}, "evaluation": {"prompts": 0}, "resources": {"gpus": 1}}
    run = bench.apply("patient", switches=["slow"], training=training, **spec)
    whole = run.trains()["fingerprint"]
    run.edit(finish=True, suspend=True)
    early = run.reaches("Succeeded", "FinishedEarly")
    step = early["finishedStep"]
    assert 0 < step < 60 and early["display"]["progress"] == f"{step}/60" and early["fingerprint"] != whole
    assert early["scores"] and Path(early["reportPath"]).exists() and early["gpuHours"] == early["totalGpuHours"]
    assert "was finished early" in bench.cli("gc", "--delete").out

    run.edit(finish=False, suspend=False)
    done = run.succeeds()
    assert (done["fingerprint"], done.get("finishedStep"), done.get("reason")) == (whole, None, None)
    assert done["gpuHours"] == done["totalGpuHours"] > early["gpuHours"]
    assert [(one["finishedStep"], one["adapterPath"]) for one in done["history"]] == [(step, early["adapterPath"])]
    assert "can go on from it" in bench.cli("gc", "--delete").out

    unbroken = bench.apply("straight", training=training | {"maxSteps": 70}, **spec)
    run.edit(training={"maxSteps": 70})
    longer = run.succeeds()
    assert list(map(int, re.findall(r"Step (\d+)/", run.logs("train")))) == list(range(1, 71))
    assert_same_weights(longer["adapterPath"], unbroken.succeeds()["adapterPath"], exactly=True)
    assert Path(longer["history"][-1]["adapterPath"], "adapter_model.safetensors").exists()
    run.assert_true_hours()
