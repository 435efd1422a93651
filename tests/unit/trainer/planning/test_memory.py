"""The plan's estimate against a traced step of the real trainer."""

import logging

import pytest

from slurmtune_api.units import GIB
from slurmtune_trainer.core.records import PlanInputs
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning import layer_trace
from slurmtune_trainer.planning.memory import Layout, choose_layout, tensor_bytes
from support.big_models import USUAL, gpus, inputs_of
from support.traces import traced_peak

pytestmark = pytest.mark.slow
extended = pytest.mark.extended
KIB = 1024


def ratio(inputs, layout):
    return tensor_bytes(inputs, layout, 2) / traced_peak(inputs, layout)


@extended
@pytest.mark.parametrize(("name", "method"), USUAL)
def test_the_estimate_is_just_above_the_traced_peak_at_full_size(name, method):
    inputs = inputs_of(name, method, 256)
    assert 1 <= ratio(inputs, choose_layout(inputs, gpus(*USUAL[name, method]))) <= 1.15


@pytest.mark.parametrize(
    ("name", "method", "layout"),
    [
        pytest.param("Qwen3-30B-A3B", "lora", Layout(Mesh(), 4096, 0), marks=extended),
        ("Llama-3.1-8B", "full", Layout(Mesh(2, 4), 4096, 0)),
        pytest.param("Llama-3.1-8B", "full", Layout(Mesh(), 4096, 0.5), marks=extended),
        pytest.param("Qwen3-32B", "lora", Layout(Mesh(), 4096, 1, selective=True), marks=extended),
        pytest.param("Qwen3-30B-A3B", "lora", Layout(Mesh(1, 4, 4), 4096, 1, selective=True), marks=extended),
        pytest.param("Qwen3-30B-A3B", "full", Layout(Mesh(1, 4, 2), 4096, 0), marks=extended),
        pytest.param("Gemma-2-9B", "full", Layout(Mesh(), 4096, 1), marks=extended),
    ],
    ids=["LoRA on experts", "HSDP", "checkpointed", "selective", "spread experts", "and sharded", "tied embeddings"],
)
def test_and_for_four_layers_of_it(name, method, layout):
    assert 1 <= ratio(inputs_of(name, method, 256, config={"num_hidden_layers": 4}), layout) <= 1.15


def test_a_default_run_on_a_mixture_counts_one_copy_of_the_experts():
    inputs = inputs_of("Qwen3-30B-A3B")
    weights, adapter = 2 * inputs.shape.parameters, 16 * inputs.shape.trainable
    assert weights + adapter < tensor_bytes(inputs, Layout(Mesh(), 0, 1), 2) < weights + adapter + 3 * GIB


def test_attention_that_keeps_its_scores_is_counted_by_the_length_of_a_row():
    """gpt-oss has a kernel that takes its sinks, unless its attention has dropout."""
    with_kernel = inputs_of("gpt-oss-20b").shape
    eager = inputs_of("gpt-oss-20b", config={"attention_dropout": 0.1}).shape
    assert ("flashAttention" in with_kernel.unsupported, "flashAttention" in eager.unsupported) == (False, True)
    assert with_kernel.layer_memory.kept.in_row_of(8192) < 320 * KIB
    assert eager.layer_memory.kept.per_key >= 64 * 2  # at least one bf16 score for each head


@extended
def test_a_family_that_loops_over_its_tokens_is_traced_too():
    shape = inputs_of("Mamba", config={"model_type": "mamba", "num_hidden_layers": 4}).shape
    assert shape.layer_memory.kept.fixed > 2 * 1536 * 16 * 4  # each token leaves its states in fp32


def test_a_model_that_cannot_be_traced_is_estimated_from_its_sizes(monkeypatch, caplog):
    traced = inputs_of("Qwen2.5-0.5B")
    forward = layer_trace.Engine.forward
    monkeypatch.setattr(layer_trace.Engine, "forward", lambda *given: (got := forward(*given), got[0].sum().item())[0])
    with caplog.at_level(logging.INFO):
        guessed = inputs_of("Qwen2.5-0.5B", config={"rms_norm_eps": 1e-4})
    assert (guessed.shape.layer_memory, "cannot be traced" in caplog.text) == (None, True)
    layout = Layout(Mesh(), 8192, 0)
    assert 1 < tensor_bytes(guessed, layout, 2) / tensor_bytes(traced, layout, 2) < 1.4


def test_a_recipe_stored_by_an_earlier_release_is_planned():
    stored = inputs_of("Qwen3-30B-A3B").wire()
    stored["shape"] = {key: value for key, value in stored["shape"].items() if "xpert" not in key and "Mem" not in key}
    inputs = PlanInputs.model_validate(stored)
    assert not inputs.shape.layer_memory
    assert choose_layout(inputs, gpus(4, "H100")).mesh == Mesh(shard=4)
