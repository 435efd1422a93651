"""`make test-models`: every family from tool data to its model cards. docs/models.md holds the result."""

import json
from pathlib import Path

import pytest

from support.card_reader import card_reader
from support.families import FAMILIES
from support.whole_run import assert_family_works

DOCS = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture(scope="module")
def logits_by_card():
    with card_reader() as reader:
        yield reader


@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_scores_merges_and_loads_as_the_docs_say(tmp_path, xlam, logits_by_card, name):
    _, report = assert_family_works(tmp_path, name, xlam, logits_by_card)
    (published,) = json.loads((tmp_path / "base/config.json").read_text())["architectures"]
    packed = "Yes" if "packing" in report.plan.savings else "No"
    layers = ", ".join(report.plan.trained_layers)
    row = f"| {name} | `{published}` | {FAMILIES[name].template} | {packed} | {layers} |"
    (tmp_path / "row.md").write_text(row)
    assert row in DOCS.read_text(encoding="utf-8").splitlines()
