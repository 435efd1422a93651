"""The manual's examples are real."""

import json
import re

import pytest
from ruamel.yaml import YAML

from localcluster.machine import PROJECT
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.manifest import read_run
from slurmtune_operator.run.failures import POLICIES
from slurmtune_trainer.data.formats import to_example
from support.objects import run_manifest

MANUAL = "".join(path.read_text() for path in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))])


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.partition(":")[0])
def test_manifests_and_parts_of_specs_are_valid(block):
    document = YAML(typ="safe").load(block)
    assert FineTuneRun.model_validate(document if "kind" in document else run_manifest(**document), extra="forbid")


@pytest.mark.parametrize("block", blocks("json"), ids=lambda block: block.split('"')[1])
def test_sample_rows_are_read(block):
    assert to_example(json.loads(block)).messages[-1]["role"] == "assistant"


def test_the_examples_are_valid():
    assert read_run(PROJECT / "examples/function-calling.yaml").spec.datasets[0].source.startswith(str(PROJECT))
    assert SlurmProfile.model_validate(YAML(typ="safe").load(PROJECT / "examples/profile.yaml"), extra="forbid")


@pytest.mark.parametrize("reason", POLICIES)
def test_every_failure_is_in_the_manual_with_its_limit(reason):
    row = next(line for line in MANUAL.splitlines() if line.startswith("| `") and f"`{reason}`" in line.split("|")[1])
    assert not POLICIES[reason].limit or f"| {POLICIES[reason].limit} |" in row
