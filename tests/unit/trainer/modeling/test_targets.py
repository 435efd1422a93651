"""Which layers a new adapter trains."""

from functools import cache

import pytest

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.planning.dry_run import dry_run
from support.families import make_family

pytestmark = pytest.mark.xdist_group("targets")
ATTENTION, EXPERTS = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"experts.gate_up_proj", "experts.down_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


@pytest.fixture(scope="module")
def shape_of(tmp_path_factory):
    folder_of = cache(lambda name: make_family(tmp_path_factory.mktemp("base"), name))

    def shape_of(name, **lora):
        model = {"source": str(folder_of(name))}
        recipe = Recipe.model_validate({"model": model, "datasets": [{"source": "/rows"}], "lora": lora})
        return dry_run(model_files.find(recipe.model), recipe)

    return shape_of


@pytest.mark.parametrize(
    ("name", "lora", "trained", "is_as_released"),
    [
        ("Qwen3 MoE", {}, ATTENTION | EXPERTS | {"gate"}, True),
        ("Qwen3 MoE", {"targets": ["gate_proj", "up_proj"]}, {"experts.gate_up_proj"}, True),
        ("Qwen3 MoE", {"targets": ["q_proj", "gate_up_proj"]}, {"q_proj", "experts.gate_up_proj"}, False),
        ("Gemma 3", {}, ATTENTION | MLP, True),
        ("gpt-oss", {"targets": ["q_proj"]}, {"q_proj"}, True),
        ("gpt-oss", {"targets": ["q_proj", "gate_up_proj", "down_proj"]}, {"q_proj"} | EXPERTS, False),
        ("gpt-oss", {"targets": ["experts"]}, EXPERTS, False),
        ("gpt-oss", {"overrides": {"exclude_modules": ["experts", "router"]}}, ATTENTION, True),
        ("Gemma 4 MoE", {}, ATTENTION | MLP | EXPERTS | {"proj"}, False),
        ("Gemma 4 MoE", {"targets": sorted(MLP)}, MLP | EXPERTS, False),
        ("Llama 4", {"targets": ["router"]}, {"router"}, False),
        ("Mamba", {}, {"in_proj", "x_proj"}, False),
    ],
)
def test_layers_are_chosen_by_what_they_are_and_a_new_choice_changes_the_fingerprint(
    shape_of, name, lora, trained, is_as_released
):
    shape = shape_of(name, **lora)
    assert (set(shape.trained_layers), shape.warnings) == (trained, [])
    assert (shape.fingerprint_parts == {}) == is_as_released


def test_experts_of_the_chosen_layers_alone_are_trained(shape_of):
    both, first = (
        shape_of("gpt-oss", targets=["down_proj"], overrides=own) for own in ({}, {"layers_to_transform": [0]})
    )
    assert both.trainable == 2 * first.trainable


@pytest.mark.parametrize(("name", "trained"), [("gpt-oss", ATTENTION), ("DeepSeek-V3", MLP | {"o_proj"})])
@pytest.mark.parametrize("lora", [{"dropout": 0.1}, {"overrides": {"use_dora": True}}], ids=["dropout", "DoRA"])
def test_settings_that_experts_cannot_take_leave_them_out_with_a_warning(shape_of, name, trained, lora):
    shape = shape_of(name, **lora)
    assert trained <= set(shape.trained_layers)
    assert not EXPERTS & set(shape.trained_layers)
    assert "get no adapter" in shape.warnings[0]


@pytest.mark.parametrize(
    ("name", "lora", "cause"),
    [
        ("gpt-oss", {"targets": ["q_proj", "up_proj"]}, "up_proj would train nothing, .* only together"),
        ("gpt-oss", {"targets": ["q_proj", "down_proj"], "dropout": 0.1}, "down_proj would .* lora.dropout"),
        ("gpt-oss", {"targets": ["q_proj", "sinks"]}, "has no sinks"),
        ("gpt-oss", {"overrides": {"target_parameters": ["up_proj"]}}, "has no up_proj"),
        ("Gemma 3", {"targets": ["q_proj", "fc1"]}, "the language model has no fc1"),
        ("Mamba", {"targets": ["in_proj", "dt_proj"]}, "dt_proj would train nothing, .* no gradient"),
    ],
)
def test_a_target_that_would_train_nothing_is_refused(shape_of, name, lora, cause):
    with pytest.raises(InputError, match=cause) as raised:
        shape_of(name, **lora)
    assert raised.value.reason == "InvalidLora"


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("Qwen3 MoE", ATTENTION),
        ("gpt-oss", ATTENTION),
        ("GLM-4 MoE", ATTENTION | MLP),
        ("Gemma 4 MoE", ATTENTION | MLP),
    ],
)
def test_experts_false_leaves_out_the_routed_experts_and_their_router(shape_of, name, trained):
    shape = shape_of(name, experts=False)
    assert set(shape.trained_layers) == trained
    assert not shape.warnings


@pytest.mark.parametrize(
    "lora", [{"targets": ["q_proj", "down_proj"]}, {"overrides": {"target_parameters": ["experts.down_proj"]}}]
)
def test_experts_false_refuses_a_target_that_only_experts_have(shape_of, lora):
    with pytest.raises(InputError, match=r"lora\.experts is false"):
        shape_of("Qwen3 MoE", experts=False, **lora)
