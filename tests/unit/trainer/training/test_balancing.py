"""Which runs get a router balancing loss, and that it is each family's own. test_against_trl.py has its gradients."""

from functools import cache

import pytest
import torch

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.engine.attention import HoistedPrefix
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.modeling.loading import load_base, setting
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.dry_run import dry_run
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.mixtures import balancing_of
from slurmtune_trainer.tasks.base import Sample
from slurmtune_trainer.tasks.sft import Sft
from slurmtune_trainer.training import balancing
from slurmtune_trainer.training.micro_batch_runner import MicroBatchRunner
from support.engines import one_rank, rows
from support.families import make_family

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def recipe_of(tmp_path_factory):
    folder_of = cache(lambda name: str(make_family(tmp_path_factory.mktemp("base"), name)))
    rows = {"datasets": [{"source": "/rows"}]}
    return lambda name, **fields: Recipe.model_validate({"model": {"source": folder_of(name)}} | rows | fields)


def shape_of(recipe):
    return dry_run(model_files.find(recipe.model), recipe)


@pytest.mark.parametrize(
    ("name", "fields", "parts"),
    [
        ("Qwen3 MoE", {}, {}),
        ("Qwen3 MoE", {"method": "full"}, {"balancingLoss": 0.001}),
        ("Qwen3 MoE", {"task": "pretrain", "method": "lora"}, {"balancingLoss": 0.001}),
        ("Qwen3 MoE", {"task": "evaluate", "method": "full"}, {}),
        ("Qwen3 MoE", {"method": "qlora"}, {"quantisedExperts": True}),
        ("Qwen3", {"method": "full"}, {}),
        ("Qwen3", {"method": "qlora"}, {}),
        ("Llama 4", {"method": "full"}, {}),
    ],
)
def test_the_fingerprint_changes_only_where_other_weights_are_trained(recipe_of, name, fields, parts):
    assert shape_of(recipe_of(name, **fields)).fingerprint_parts == parts


def balancing_loss(model, samples, optimizations):
    engine = Engine(model)
    engine.configure(optimizations)
    runner = MicroBatchRunner(engine, Layout(Mesh(), 0, 1.0), one_rank(CPU), lambda: None)
    loss = balancing.BalancingLoss(runner, 1)
    loss.begin_step(samples)
    total = sum(loss.forward(part, HoistedPrefix(), Sft(None).losses)[1] for part in (samples[:2], samples[2:]))
    total.backward()
    engine.close()
    return total.item()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gpt-oss"]
    + [
        pytest.param(name, marks=pytest.mark.extended)
        for name in ("Qwen3.5 MoE", "Qwen3-Next", "Granite 4 hybrid", "Jamba")
    ],
)
def test_the_loss_is_the_models_own_for_the_whole_batch(recipe_of, name):
    recipe = recipe_of(name, method="full")
    shape, model = shape_of(recipe), load_base(recipe.model.source, recipe, CPU)
    assert balancing_of(shape) == setting(model.config, "router_aux_loss_coef") > 0
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.tokens) for row in rows()], True, padding_value=-1)
    own = model(input_ids=tokens.clamp(0), attention_mask=tokens >= 0, output_router_logits=True, use_cache=False)
    for optimizations in ([], [] if "packing" in shape.unsupported else ["packing"]):
        found = balancing_loss(model, [Sample([row]) for row in rows()], optimizations)
        assert found == pytest.approx(own.aux_loss.item(), rel=1e-5)


def test_of_a_large_batch_only_the_first_rows_are_counted(recipe_of, monkeypatch):
    recipe, samples = recipe_of("Qwen3 MoE", method="full"), [Sample([row]) for row in rows()]
    model = load_base(recipe.model.source, recipe, CPU)
    whole = balancing_loss(model, samples, ["packing"])
    monkeypatch.setattr(balancing, "COUNTED_SAMPLES", 3)
    estimate = balancing_loss(model, samples, ["packing"])
    assert estimate != whole and estimate == pytest.approx(whole, rel=0.05)
