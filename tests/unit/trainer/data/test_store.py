"""What a folder of tokens keeps besides the tokens."""

import argparse
import json
import re

import pytest
from ruamel.yaml import YAML

from slurmtune_api.recipe import Recipe
from slurmtune_cli import plan
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.store import SKIPPED_FILE, shown_row
from slurmtune_trainer.data.tokenize.cache import tokenized
from slurmtune_trainer.hub.model_files import ModelFiles
from support.tiny import write_jsonl

ROWS = [{"id": number, "prompt": f"Count to {number}.", "completion": "Done."} for number in range(12)]


@pytest.fixture
def tokens_of(tmp_path, model):
    def make(rows, kind="conversations", scoring_only=False, dataset=None, **data):
        dataset = {"source": str(write_jsonl(tmp_path / "d.jsonl", rows))} | (dataset or {})
        recipe = Recipe(model={"source": str(model)}, datasets=[dataset], data={"maxLength": 128} | data)
        return tokenized(recipe, kind, ModelFiles(model, model), tmp_path, print, scoring_only=scoring_only)

    return make


def test_held_out_rows_keep_their_columns_which_change_the_folder_and_not_the_fingerprint(tokens_of):
    rows = [{"prompt": "Unanswered", "completion": ""}, *ROWS]
    tokens = tokens_of(rows, holdoutRows=4, maxSkipped=0.5)
    items, tokenizer = tokens.holdout_items(), tokens.tokenizer(False)
    assert len(items) == 4
    for item, index in zip(items, tokens.contents.holdout, strict=True):
        assert (item.row, int(item.location.split()[-1])) == (ROWS[index], index + 2)
        assert item.row["prompt"] in shown_row(tokens, tokenizer, index)
    assert tokens.contents.first_row == shown_row(tokens, tokenizer, 0)
    assert "⟦Done." in tokens.contents.first_row
    assert (tokens.summary.formats, tokens.sizes.warnings) == (["completion"], ["d.jsonl: fields left out: id."])
    assert not set(tokens.trained_prompt_keys()) & set(tokens.holdout_prompt_keys())

    edited = tokens_of([row | {"id": "x"} for row in rows], holdoutRows=4, maxSkipped=0.5)
    assert (edited.contents.digest, edited.holdout_items()[0].row["id"]) == (tokens.contents.digest, "x")
    quiet = tokens_of(rows, dataset={"ignore": ["id"]}, holdoutRows=4, maxSkipped=0.5)
    assert (quiet.contents.digest, quiet.sizes.warnings) == (tokens.contents.digest, [])
    scored = tokens_of(ROWS[:1], scoring_only=True).holdout_prompt_keys()
    assert scored[0] in {*tokens.trained_prompt_keys(), *tokens.holdout_prompt_keys()}


@pytest.mark.parametrize(
    ("kind", "scoring_only"), [("conversations", False), ("conversations", True), ("blocks", False)]
)
def test_every_skipped_row_is_listed_and_the_advice_to_go_on_works(tokens_of, kind, scoring_only):
    rows = [*ROWS, *[ROWS[0] | {"completion": "Wrong.", "label": False}] * 120, ROWS[0] | {"completion": ""}]
    with pytest.raises(InputError, match="label marks the answer as bad") as raised:
        tokens_of(rows, kind, scoring_only)
    advised = YAML(typ="safe").load(re.search("`(.*)`", str(raised.value))[1])
    tokens = tokens_of(rows, kind, scoring_only, **advised["data"])
    skipped = [json.loads(line) for line in (tokens.folder / SKIPPED_FILE).read_text().splitlines()]
    assert [int(row["location"].split()[-1]) for row in skipped] == list(range(13, 134))
    assert ["label" in row["cause"] for row in skipped] == [True] * 120 + [False]
    assert "d.jsonl: fields left out: id." in tokens.sizes.warnings
    kept, tokenizer = range(tokens.summary.rows - 121), tokens.tokenizer(False)
    assert "Wrong" not in "".join(shown_row(tokens, tokenizer, index) for index in kept)


def test_a_plan_shows_the_formats_and_the_warnings(tmp_path, model, capsys):
    sources = [{"source": str(write_jsonl(tmp_path / "d.jsonl", ROWS))}]
    sources.append(sources[0] | {"template": {"prompt": "{id}: {prompt}"}})
    manifest = {"apiVersion": "slurmtune.dev/v1alpha1", "kind": "FineTuneRun", "metadata": {"name": "a"}}
    spec = {"model": {"source": str(model)}, "datasets": sources}
    (tmp_path / "run.yaml").write_text(json.dumps(manifest | {"spec": spec}))
    plan.execute(argparse.Namespace(file=tmp_path / "run.yaml", name=None, profile=None, show=0, output="json"))
    shown = json.loads(capsys.readouterr().out)
    assert shown["data"]["formats"] == ["completion", "template"]
    assert "d.jsonl: fields left out: id." in shown["warnings"]
