"""Mixtures on every mesh, over real ranks. One rank with the whole model is the judge."""

from functools import partial

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning import meshes as planned
from support.families import make_family
from support.ranks import on_mesh, on_mesh_in_bf16
from support.stages import Stages
from support.tiny import assert_same_weights, make_model

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.slow]
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "router_aux_loss_coef": 0.5,
}
# Fewer rows than four ranks, and a norm that clips.
TRAINING = {"maxSteps": 6, "batchSize": 3, "maxGradNorm": 0.5}


def train_on(stages, mesh, until, gradients, **layout):
    endings = stages.train_on_ranks(mesh.world_size, until, before=partial(on_mesh, mesh, gradients, **layout))
    assert endings == [f"Stopped at step {until}." if until else "done"] * mesh.world_size


def assert_each_mesh_goes_on_as_one_rank_would(tmp_path, model, rows, meshes, **recipe):
    """`meshes` has each with the rest of its layout. Each goes on from the checkpoint of the one before."""
    training = TRAINING | {"maxSteps": len(meshes) + 1}
    alone, many = (Stages(tmp_path / name, model, rows, training=training, **recipe) for name in ("one", "many"))
    for stages in (alone, many):
        stages.run("prepare")
    train_on(alone, Mesh(), None, tmp_path / "expected")
    for step, (mesh, layout) in enumerate(meshes, 1):
        train_on(many, mesh, step if step < len(meshes) else None, tmp_path / "found", **layout)
        found, expected = (torch.load(tmp_path / name / f"{step}.pt") for name in ("found", "expected"))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5, msg=partial("{}: {}".format, mesh))
        assert any(gradient.any() for name, gradient in expected.items() if ".experts." in name)
    assert many.losses == pytest.approx(alone.losses, abs=1e-4)
    return alone, many


@pytest.mark.parametrize("method", ["lora", "full"])
def test_spread_experts_and_replicas_give_the_unsharded_gradients_and_resume_on_each_other(tmp_path, alpaca, method):
    model = make_model(tmp_path / "base", num_experts=6, **MIXTURE)
    meshes = [(Mesh(1, 2, 2), {}), (Mesh(2, 2, 2), {"token_budget": 0, "checkpointed_share": 1.0})]
    alone, many = assert_each_mesh_goes_on_as_one_rank_would(tmp_path, model, alpaca, meshes, method=method)
    assert_same_weights(many.result, alone.result, exactly=False, moved=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_kind_of_mesh_follows_another(tmp_path, alpaca, method):
    """On the second, two ranks share three experts."""
    model = make_model(tmp_path / "base", num_experts=6, **MIXTURE)
    kinds = [Mesh(2, 2), Mesh(1, 4, 2), Mesh(2), Mesh(1, 3, 3), Mesh(1, 2)]
    meshes = [(mesh, {"token_budget": 0 if index % 2 else 10**4}) for index, mesh in enumerate(kinds)]
    alone, many = assert_each_mesh_goes_on_as_one_rank_would(tmp_path, model, alpaca, meshes, method=method)
    assert_same_weights(many.result, alone.result, exactly=False, moved=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("gpt-oss", "full"),
        ("gpt-oss in MXFP4", "lora"),
        ("Qwen3.5 MoE", "full"),
        ("Qwen3-Next", "lora"),
        ("DeepSeek-V3", "full"),
        ("GLM-4 MoE", "lora"),
    ],
)
def test_other_families_spread_their_experts_too(tmp_path, alpaca, name, method):
    model = make_family(tmp_path / "base", name)
    alone, _ = assert_each_mesh_goes_on_as_one_rank_would(tmp_path, model, alpaca, [(Mesh(1, 2, 2), {})], method=method)
    assert alone.workspace.load_prepared().shape.spreadable_experts == 4


@pytest.mark.extended
def test_the_experts_adapters_are_sharded_and_the_others_are_not(tmp_path, alpaca):
    stages = Stages(tmp_path, make_model(tmp_path / "base", num_experts=4, **MIXTURE), alpaca, training=TRAINING)
    stages.run("prepare")
    train_on(stages, Mesh(1, 2, 2), 1, tmp_path / "gradients")
    (saved,) = stages.workspace.scratch.glob("step-*")
    tensors = FileSystemReader(saved).read_metadata().state_dict_metadata
    chunks = {(".experts." in name, len(tensor.chunks)) for name, tensor in tensors.items() if "step" not in name}
    assert chunks == {(True, 2), (False, 1)}


@pytest.mark.extended
def test_an_earlier_adapter_goes_on_by_dpo_on_spread_experts(tmp_path, alpaca, pairs):
    model = make_model(tmp_path / "base", num_experts=4, **MIXTURE)
    start = {"source": str(model), "adapter": str(Stages(tmp_path / "sft", model, alpaca, training=TRAINING).train())}
    meshes = [(Mesh(1, 2, 2), {"checkpointed_share": 1.0, "selective": True})]
    alone, many = assert_each_mesh_goes_on_as_one_rank_would(tmp_path, start, pairs, meshes, task="dpo")
    assert_same_weights(many.result, alone.result, exactly=False, moved=1e-3)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("Qwen3 MoE", {"lora": {"experts": False}}),
        ("gpt-oss", {}),
        ("GLM-4 MoE", {}),  # its router is kept in fp32, and so sharded on its own
        ("GLM-4 MoE", {"method": "full"}),
        ("Nemotron-H", {}),
        ("Gemma 4 MoE", {}),  # its experts cannot be spread
        ("Llama 4", {}),
    ],
    ids=str,
)
def test_in_bf16_the_widest_mesh_that_a_family_allows_follows_fp32(tmp_path, alpaca, name, recipe):
    model, training = make_family(tmp_path / "base", name), TRAINING | {"maxSteps": 3}
    alone, two = (Stages(tmp_path / folder, model, alpaca, training=training, **recipe) for folder in "ab")
    alone.train()
    two.run("prepare")
    mesh = planned.meshes(two.workspace.load_prepared().shape, Hardware(gpus=2))[-1]
    assert (
        two.train_on_ranks(mesh.world_size, before=partial(on_mesh_in_bf16, mesh, tmp_path / "found")) == ["done"] * 2
    )
    assert two.losses == pytest.approx(alone.losses, abs=0.15)
    assert two.losses != pytest.approx(alone.losses, abs=1e-4)
