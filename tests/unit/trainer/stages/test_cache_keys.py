"""Runs that share a cache get what they would have got alone."""

import pytest

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.planning import dry_run
from slurmtune_trainer.stages import resolve
from support.stages import Stages
from support.tiny import make_model

pytestmark = pytest.mark.slow
DROPOUT = {"lora": {"dropout": 0.1}}


def recipe_of(model, **fields):
    return Recipe.model_validate({"model": {"source": str(model)}, "datasets": [{"source": "/rows"}]} | fields)


def shape_of(recipe, cache):
    return resolve.shape_of(recipe, model_files.find(recipe.model), cache)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"data": {"maxLength": 64}}, {"data": {"maxLength": 65}}),
        (DROPOUT, DROPOUT | {"task": "dpo"}),
        ({}, {"training": {"optimizer": "adamw8bit"}}),
    ],
    ids=["maxLength", "dpo", "optimizer"],
)
def test_a_cached_dry_run_is_that_of_the_whole_recipe(tmp_path, first, second):
    scaled = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = make_model(tmp_path / "model", max_position_embeddings=64, rope_parameters=scaled)
    recipes = [recipe_of(model, **fields) for fields in (first, second)]
    alone = [dry_run.dry_run(model_files.find(recipe.model), recipe) for recipe in recipes]
    assert alone[0] != alone[1]
    assert [shape_of(recipe, tmp_path) for recipe in recipes] == alone


def test_a_sweep_over_the_learning_rate_shares_one_dry_run_and_another_release_does_not(tmp_path, model, monkeypatch):
    for rate in (1e-3, 1e-4):
        shape_of(recipe_of(model, training={"learningRate": rate}), tmp_path)
    assert len(list(tmp_path.glob("checked/*"))) == 1
    monkeypatch.setattr(resolve, "_code_digest", lambda: "another")
    shape_of(recipe_of(model), tmp_path)
    assert len(list(tmp_path.glob("checked/*"))) == 2


def test_the_scores_of_a_bare_model_are_not_taken_for_those_of_its_merge(tmp_path, model, alpaca):
    job_spec = {"evaluation": {"prompts": 0, "datasets": [{"source": str(alpaca)}]}}
    spec = {"source": str(model), "adapter": str(Stages(tmp_path, model, alpaca).train())}
    scored = Stages(tmp_path, spec, alpaca, job_spec, task="evaluate").finish().scores
    continued = Stages(tmp_path, spec, alpaca, job_spec, method="full", training={"maxSteps": 1}).finish().scores
    assert continued.base.loss == pytest.approx(scored.tuned.loss, abs=1e-3)
    assert scored.tuned.loss < scored.base.loss - 0.01
