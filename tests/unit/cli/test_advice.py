"""A setting from another tool gets a message that names ours."""

import json
import re

import pytest

from localcluster.machine import PROJECT
from slurmtune_api.advice import _fields
from slurmtune_api.other_tools import SETTINGS
from slurmtune_api.run import RunSpec
from support.commands import slurmtune
from support.objects import run_manifest, sweep_manifest


def refusal(folder, document):
    (folder / "run.yaml").write_text(json.dumps(document))
    done = slurmtune("plan", folder / "run.yaml")
    assert done.code == 2
    return done.err


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"training": {"learning_rate": 1}}, "training.learning_rate: unknown field; write learningRate"),
        ({"learning_rate": 1}, "use training.learningRate"),
        ({"training": {"gradientAccumulationSteps": 4}}, "use training.batchSize"),
        ({"training": {"warmup": 10}}, "use warmupSteps"),
        ({"training": {"warmupSteps": 0.1}}, "write warmup: 0.1"),
        ({"data": {"holdoutRows": 0.05}}, "write holdoutRows: 5%"),
        ({"training": {"optimizer": "paged_adamw_8bit"}}, "write adamw8bit"),
        ({"training": {"bf16": True}}, "leave it out: the plan chooses this. See docs/migrating.md"),
        ({"training": {"epoch": 1}}, "did you mean epochs?"),
        ({"training": {"type": 1}}, "check its spelling"),
        ({"lora": {"r": 8}}, "use lora.rank"),
        ({"datasets": [{"path": "org/rows"}]}, "datasets[0].path: unknown field; use source"),
        ({"model": "org/model"}, "write {source: ...}"),
        ({"validation_file": "v.jsonl"}, "use data.validation"),
    ],
)
def test_a_foreign_field_of_a_run_or_a_template_names_ours(tmp_path, spec, words):
    assert words in refusal(tmp_path, run_manifest(**spec))
    assert words in refusal(tmp_path, sweep_manifest(template=spec))


def test_a_whole_foreign_file_is_translated(tmp_path):
    said = refusal(tmp_path, {"base_model": "org/model", "learning_rate": 1e-4, "datasets": [], 7: 1})
    assert said.splitlines()[1:] == ["  base_model: use model.source", "  learning_rate: use training.learningRate"]
    assert "must hold a document" in refusal(tmp_path, {"replicas": 3})


def test_the_advice_and_the_page_name_only_fields_that_exist():
    rows = re.findall(r"^\| (`.*?) \|", (PROJECT / "docs/migrating.md").read_text(), re.MULTILINE)
    named = set(re.findall(r"\w+(?:\.\w+)+", " ".join([*rows, *SETTINGS.values()]).replace("[]", "")))
    assert named - {".".join(path) for path in _fields(RunSpec)} == {"metadata.name"}
