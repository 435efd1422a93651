"""What torch.compile is given, and how often."""

from contextlib import closing
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from slurmtune_trainer.engine import selective_checkpointing
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.parity_check import Workload, check_parity
from slurmtune_trainer.modeling.mesh import Mesh
from support.engines import assert_same_step, one_step, rows, tiny_model
from support.ranks import compiled_on_mesh, on_mesh
from support.stages import Stages
from support.tiny import make_model

pytestmark = pytest.mark.slow
COMPILED = ["packing", "sharedPrefix", "lastLayer", "chunkedLoss", "fusedLora", "groupedExperts", "compiledLayers"]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def test_layers_compile_once_and_on_a_full_pack(monkeypatch):
    first_calls = []

    def backend(graph, inputs):
        first_calls.append([tuple(one.shape) for one in inputs if isinstance(one, torch.Tensor)])
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    # The pack is as long as the model is wide, which must not be taken for a rule.
    model = tiny_model("llama", num_hidden_layers=4, hidden_size=84, num_attention_heads=2, num_key_value_heads=1)
    with closing(Engine(model)) as engine:
        assert check_parity(engine, COMPILED, Workload(rows(), token_budget=1000)) == {}
    # The norm, the projections before attention, the one after it, the MLP, and the loss of all 36 answer tokens.
    tokens = [next(shape[1] for shape in shapes if len(shape) > 2 and shape[0] == 1) for shapes in first_calls[:4]]
    assert tokens == [84] * 4 and (36,) in first_calls[4]
    assert_same_step(one_step(model, COMPILED, budget=48), one_step(model, []))
    assert len(first_calls) == 5


@pytest.mark.extended
@pytest.mark.parametrize(("family", "adapter"), [("qwen3", True), ("llama", False), ("qwen3_moe", True)])
def test_inductor_gives_the_plain_paths_gradients_under_each_kind_of_checkpointing(family, adapter, monkeypatch):
    monkeypatch.setattr(selective_checkpointing, "_MIN_TERMS", 16)
    model = tiny_model(family, adapter=adapter, num_hidden_layers=4)
    plain = one_step(model, [])
    for share, selective in [(0, False), (0.5, False), (0.5, True)]:
        assert_same_step(one_step(model, COMPILED, 48, share, selective), plain, f"{share}, {selective}")
    assert all("attend" in reason for reason in counters["graph_break"])


@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
def test_compiled_layers_with_spread_experts_give_the_unsharded_gradients(tmp_path, alpaca):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = make_model(tmp_path / "base", model_type="qwen3_moe", num_hidden_layers=3, **experts)
    layout = {"checkpointed_share": 0.3, "selective": True}
    for name, mesh, before in [("one", Mesh(), on_mesh), ("two", Mesh(1, 2, 2), partial(compiled_on_mesh, **layout))]:
        stages = Stages(tmp_path / name, model, alpaca, training={"maxSteps": 2})
        stages.run("prepare")
        endings = stages.train_on_ranks(mesh.world_size, None, before=partial(before, mesh, tmp_path / f"{name}-step"))
        assert endings == ["done"] * mesh.world_size
    found, expected = (torch.load(tmp_path / f"{name}-step/2.pt") for name in ("two", "one"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)
