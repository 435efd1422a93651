"""The example of distillation on the local cluster, with tiny models and a teacher that is another run."""

import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from localcluster.machine import PROJECT
from support.tiny import make_model

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("busy")]


def test_a_student_waits_for_its_teacher_and_ends_nearer_to_it(bench):
    spec = YAML(typ="safe").load(PROJECT / "examples/distill.yaml")["spec"]
    rows = shutil.copyfile(PROJECT / "examples/word-problems.csv", bench.storage / "problems.csv")
    spec["datasets"][0]["source"], spec["model"] = str(rows), {"source": str(bench.storage / "model")}
    spec["distill"] = {"teacher": {"fromRun": "teacher"}, "maxNewTokens": 6}
    spec["training"]["learningRate"] = 5e-3
    student = bench.apply("student", **spec | {"resources": {"gpus": 2}})
    assert "teacher does not exist" in student.reaches("Pending", "WaitingForRun")["message"]

    larger = make_model(bench.storage / "larger", seed=1, hidden_size=48, initializer_range=0.1)
    quick = {"training": {"maxSteps": 2, "batchSize": 4}, "data": {"holdoutRows": 0}, "resources": {"gpus": 1}}
    bench.apply("teacher", model={"source": str(larger)}, **quick).succeeds()
    status = student.succeeds()
    assert status["scores"]["changes"]["teacher.kl"]["verdict"] == "better"
    assert status["headline"].startswith("KL ") and "<h4>Teacher" in Path(status["reportPath"]).read_text()
