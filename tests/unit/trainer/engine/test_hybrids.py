"""Packed hybrids. test_optimizations.py and test_continuous_batching.py compare them with the plain path too."""

import os
import random
import subprocess
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch.nn.functional import conv1d, silu
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from slurmtune_trainer.data.store import TokenSequence
from slurmtune_trainer.engine import compatibility, linear_attention, packing, recurrence
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.optimizations import optimizations_for
from slurmtune_trainer.engine.packing import ForwardRequest
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.engine.segments import ROOT, Segments
from support.engines import HYBRID_CASES, VOCABULARY, assert_same_step, awkward_requests, one_step, tiny_model
from support.families import make_family
from support.stages import Stages

pytestmark = pytest.mark.slow
PACKED = ["packing", "sharedPrefix"]
KERNELS = [*PACKED, "linearAttention"]
TOKEN_BY_TOKEN = modeling_qwen3_5.torch_recurrent_gated_delta_rule


def documented_convolution(x, weight, bias, *, activation, initial_state, cu_seqlens, cu_seqlens_cpu):
    """flash-linear-attention's: [1, tokens, channels], and a state of [sequences, channels, width]."""
    assert initial_state.shape == (len(cu_seqlens) - 1, *weight.shape) and cu_seqlens_cpu[-1] == x.shape[1]
    rows = zip(initial_state, x[0].T.split(cu_seqlens.diff().tolist(), dim=1), strict=True)
    found = [conv1d(torch.cat(row, dim=1)[:, 1:], weight[:, None], bias, groups=len(weight)) for row in rows]
    output = torch.cat(found, dim=1).T[None]
    return silu(output) if activation else output, None


def documented_delta_rule(*inputs, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **options):
    assert cu_seqlens_cpu[-1] == inputs[0].shape[1]
    states = [None] * (len(cu_seqlens) - 1) if initial_state is None else initial_state.split(1)
    found = [
        TOKEN_BY_TOKEN(*(one[:, start:end] for one in inputs), initial_state=state, output_final_state=True, **options)
        for (start, end), state in zip(pairwise(cu_seqlens.tolist()), states, strict=True)
    ]
    outputs, finals = zip(*found, strict=True)
    return torch.cat(outputs, dim=1), torch.cat(finals) if output_final_state else None


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setattr(recurrence, "library", lambda: (documented_convolution, documented_delta_rule))


def test_segments_end_where_rows_branch():
    rows = [[*range(8), 20, 21, 22], [*range(8), 20, 30], [*range(8), 40], [*range(8), 40], [50, 51]]
    segments = Segments(packing.pack([ForwardRequest(numpy.array(row), packing.NO_TOKENS) for row in rows], share=True))
    assert segments.lengths == [8, 1, 2, 1, 1, 2]
    assert segments.parents == [ROOT, 0, 1, 1, 0, ROOT]
    assert segments.last_of_requests == [2, 3, 4, 4, 5]
    assert segments.waves() == [[0], [1], [2, 3, 4, 5]]
    assert segments.windows(numpy.array([11, 14]), 4).tolist() == [[6, 7, 8, 11], [-2, -1, 13, 14]]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", HYBRID_CASES)
@torch.no_grad()
def test_a_row_in_a_pack_has_the_logits_that_it_has_alone(family):
    model = tiny_model(family, adapter=False, initializer_range=0.2)
    for seed in range(3):
        requests = awkward_requests(seed)
        alone = torch.cat([model(torch.tensor(one.tokens)[None], use_cache=False).logits[0] for one in requests])
        with closing(Engine(model)) as engine:
            for optimizations in (["packing"], PACKED, KERNELS):
                engine.configure(optimizations)
                torch.testing.assert_close(engine.logits(requests), alone, atol=2e-4, rtol=0)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("budget", [48, 10**6], ids=["hoisted", "one pack"])
def test_gradients_pass_through_the_states_that_the_kernels_are_given(budget):
    model = tiny_model("qwen3_5_text", adapter=False, initializer_range=0.2)
    assert_same_step(one_step(model, KERNELS, budget=budget, checkpointed_share=0.5), one_step(model, []))


@pytest.mark.extended
@pytest.mark.skipif(not (find_spec("fla") and find_spec("triton")), reason="needs fla-core and triton")
def test_the_librarys_own_kernels_give_the_plain_paths_gradients(tmp_path):
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "support.triton_interpreter"], env=os.environ | variables, check=True)


def dpo_on(folder, pairs, name, method):
    base = folder / "base" if (folder / "base").exists() else make_family(folder / "base", "Qwen3.5")
    training = {"maxSteps": 3, "batchSize": 3, "learningRate": 1e-3}
    return Stages(folder / name, base, pairs, task="dpo", method=method, training=training)


def test_dpo_trains_as_on_padded_rows(tmp_path, pairs, monkeypatch):
    packed, padded = (dpo_on(tmp_path, pairs, name, "lora") for name in ("packed", "padded"))
    packed.run("prepare")
    assert set(PACKED) <= set(packed.run("train").plan.savings)
    monkeypatch.setattr(compatibility, "_mixes_tokens_otherwise", lambda *_: True)
    padded.run("prepare")
    assert "packing" not in padded.run("train").plan.savings
    assert packed.losses == pytest.approx(padded.losses, abs=1e-4)
    assert len(set(packed.losses)) == 3


@pytest.mark.extended
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_sharded_ranks_train_as_one_does(tmp_path, pairs, method):
    alone, sharded = (dpo_on(tmp_path, pairs, name, method) for name in ("one", "many"))
    alone.train()
    sharded.run("prepare")
    assert sharded.train_on_ranks(2, None, "fsdp") == ["done"] * 2
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-3)


def test_only_hybrids_on_gpus_are_planned_with_the_kernels():
    def planned(family, device):
        found = optimizations_for(find_unsupported(tiny_model(family), trains=True), device, adapter=True)
        return "linearAttention" in [*found.used, *found.skipped]

    assert planned("qwen3_5_text", "bf16 gpu")
    assert not planned("qwen3_5_text", "cpu") and not planned("llama", "bf16 gpu")


def test_without_the_library_or_with_a_leak_in_it_rows_go_one_by_one(monkeypatch):
    def leaking(*inputs, initial_state, **options):
        return documented_delta_rule(*inputs, initial_state=None, **options)

    monkeypatch.setitem(sys.modules, "fla.modules.causal_conv1d", None)
    with closing(Engine(tiny_model("qwen3_5_text", initializer_range=0.2))) as engine:
        assert "ModuleNotFoundError" in check_parity(engine, KERNELS)["linearAttention"]
        assert engine.optimizations == PACKED
        monkeypatch.setattr(recurrence, "library", lambda: (documented_convolution, leaking))
        assert "than the plain path" in check_parity(engine, KERNELS)["linearAttention"]
        assert engine.optimizations == PACKED


def test_the_plain_path_never_takes_the_kernel_that_transformers_found(monkeypatch):
    def refusing(*_, **__):
        raise RuntimeError("Triton is too old for this GPU")

    monkeypatch.setitem(sys.modules, "a_library", SimpleNamespace(rule=refusing))
    reference = linear_attention._reference(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    found = use_kernel_func_from_hub_with_fallback("rule", "a_library")(reference)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", found)
    model = tiny_model("qwen3_5_text")
    assert_same_step(one_step(model, PACKED), one_step(model, []))
    with pytest.raises(RuntimeError, match="too old"):
        model(torch.tensor([[1, 2]]))


def test_a_layer_that_does_not_hand_on_the_borders_is_not_packed():
    model = tiny_model("lfm2")
    mixer = model.get_decoder().layers[0].conv
    mixer.register_forward_pre_hook(lambda _, __, given: ((given["hidden_states"],), {}), with_kwargs=True)
    with closing(Engine(model)) as engine:
        assert "where each row starts" in check_parity(engine, ["packing"])["packing"]


def test_a_mixer_that_takes_no_keywords_is_left_as_it_is():
    model = tiny_model("lfm2")
    mixer = model.get_decoder().layers[0].conv

    class OlderShortConv(type(mixer)):
        __module__ = type(mixer).__module__

        def forward(self, hidden_states, cache=None, attention_mask=None):
            return super().forward(hidden_states)

    mixer.register_forward_pre_hook(lambda _, __, given: ((given["hidden_states"],), {}), with_kwargs=True)
    expected, mixer.__class__ = one_step(model, []), OlderShortConv
    assert "packing" in find_unsupported(model, trains=True)
    assert_same_step(one_step(model, []), expected)


def test_layers_are_compiled_once_for_all_lengths(monkeypatch):
    graphs, draw = [], random.Random(0)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    model = tiny_model("qwen3_5_text", adapter=False, layer_types=["linear_attention"] * 2 + ["full_attention"])
    torch.compiler.reset()
    counts = []
    with closing(Engine(model)) as engine, torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        engine.configure([*PACKED, "compiledLayers"])
        for lengths in ([21, 30], [70, 9, 11], [131, 66], [200, 40, 9, 9, 64]):
            rows = [TokenSequence(draw.choices(range(VOCABULARY), k=count), [True] * count) for count in lengths]
            engine.forward(rows).logprobs.sum().backward()
            counts.append(len(graphs))
    torch.compiler.reset()
    assert counts == [counts[0]] * 4
    assert any("softplus" in graph.code for graph in graphs)  # between the convolution and the delta rule
