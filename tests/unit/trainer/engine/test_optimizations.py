"""Each optimization against the plain path, on every family, and what becomes of a model that it does not fit."""

import logging
from contextlib import closing

import numpy
import pytest
from torch.profiler import profile
from transformers import AutoModelForCausalLM

from slurmtune_api.job_spec import Hardware
from slurmtune_trainer.engine import attention, chunked_loss, packing
from slurmtune_trainer.engine.compatibility import find_unsupported
from slurmtune_trainer.engine.engine import Engine
from slurmtune_trainer.engine.parity_check import check_parity
from slurmtune_trainer.modeling.mesh import Mesh
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.plan import optimizations_of
from support.engines import FAMILIES, HYBRID_CASES, assert_same_step, one_step, tiny_model, varlen_on_a_cpu
from support.stages import Stages
from support.tiny import config_of, make_model

pytestmark = pytest.mark.slow
PACKED = ["packing", "sharedPrefix"]
ON_A_CPU = [*PACKED, "lastLayer", "chunkedLoss", "fusedLora", "oneDnn"]
CASES = {
    "packing": {"optimizations": ["packing"]},
    "a prefix within a micro-batch": {"optimizations": PACKED},
    "a prefix across micro-batches": {"optimizations": PACKED, "budget": 48},
    "last layer": {"optimizations": ["packing", "lastLayer"]},
    "chunked loss": {"optimizations": ["chunkedLoss"]},
    "fused": {"optimizations": ["fusedLora"]},
    "oneDNN": {"optimizations": ["oneDnn"]},
    "all": {"optimizations": ON_A_CPU, "budget": 48},
    "all, with gradient checkpointing": {"optimizations": ON_A_CPU, "budget": 48, "checkpointed_share": 1},
    "all, with selective checkpointing": {
        "optimizations": ON_A_CPU,
        "budget": 48,
        "checkpointed_share": 1,
        "selective": True,
    },
}


@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("family", [*FAMILIES, *HYBRID_CASES])
def test_each_optimization_gives_the_plain_paths_loss_and_gradients(family, adapter):
    model = tiny_model(family, adapter=adapter)
    useless = {"oneDnn", "lastLayer"} if family == "lfm2" else {"oneDnn"}  # right, but no faster
    assert set(ON_A_CPU) & find_unsupported(model, trains=True).keys() == useless
    plain = one_step(model, [], budget=0)
    for name, case in CASES.items():
        assert_same_step(one_step(model, **case), plain, name)
    assert_same_step(one_step(model, []), plain, "the model is left as it was")
    with closing(Engine(model)) as engine:
        assert check_parity(engine, ON_A_CPU) == {}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
def test_flash_attention_is_given_the_rows_and_their_windows(family, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", varlen_on_a_cpu)
    model = tiny_model(family)
    assert_same_step(one_step(model, [*ON_A_CPU, "flashAttention"], budget=48), one_step(model, []))


def test_the_work_that_is_saved():
    model, seen = tiny_model("llama"), {"first": [], "last": [], "head": []}
    layers = model.get_decoder().layers
    for name, part in zip(seen, [layers[0].mlp.act_fn, layers[-1].mlp.act_fn], strict=False):
        part.register_forward_hook(lambda _, __, output, name=name: seen[name].append(output.shape[1]))
    real = chunked_loss.score_tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            chunked_loss,
            "score_tokens",
            lambda logits, targets: seen["head"].append(len(logits)) or real(logits, targets),
        )
        one_step(model, ON_A_CPU, budget=60)
    # The five rows have 181 tokens: 20 in common, 12 more between two, and a last that is only predicted.
    assert seen["first"][0] == 20 and len(seen["first"]) > 2
    assert sum(seen["first"]) == 181 - 4 * 20 - 12 - 5
    assert sum(seen["last"][1:]) == sum(seen["head"]) == 36
    assert max(seen["head"]) == 4


def test_a_step_asks_the_device_for_no_value():
    model = tiny_model("qwen3")
    with profile() as profiler:
        one_step(model, [*PACKED, "lastLayer", "chunkedLoss", "fusedLora"], budget=48)
    assert not {"aten::item", "aten::nonzero", "aten::is_nonzero"} & {event.key for event in profiler.key_averages()}


def test_a_kernel_that_is_wrong_or_missing_is_dropped_and_the_others_stay(monkeypatch, caplog):
    wanted = [*ON_A_CPU, "flashAttention"]
    with closing(Engine(tiny_model("llama"))) as engine, caplog.at_level(logging.WARNING):
        assert "NotImplementedError" in check_parity(engine, wanted)["flashAttention"]  # a CPU has none
        monkeypatch.setattr(
            attention, "varlen_attn", lambda *given, **options: varlen_on_a_cpu(*given, **options).roll(1, 0)
        )
        assert check_parity(engine, wanted) == {"flashAttention": "gave other losses than the plain path at start-up"}
        assert engine.optimizations == ON_A_CPU
    assert "Going without flashAttention" in caplog.text


def test_rows_that_see_each_other_are_caught_and_the_plan_says_so(tmp_path, model, alpaca, monkeypatch):
    real = packing.pack

    def leaking(*arguments, **options):
        pack = real(*arguments, **options)
        return pack._replace(kv_indices=[numpy.arange(path[-1] + 1) for path in pack.kv_indices])

    monkeypatch.setattr(packing, "pack", leaking)
    stages = Stages(tmp_path, model, alpaca, training={"maxSteps": 1})
    assert stages.run("prepare").plan.savings[:2] == PACKED
    plan = stages.run("train").plan
    assert "plain path" in plan.skipped_savings["packing"]
    assert (plan.skipped_savings["sharedPrefix"], plan.savings[0]) == ("needs packing", "chunkedLoss")


def test_what_the_parity_checks_short_rows_cannot_show_is_ruled_out_beforehand():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    scaled = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert ["sharedPrefix" in find_unsupported(scaled, trains=True, longest=longest) for longest in (64, 65)] == [
        False,
        True,
    ]
    windowed = AutoModelForCausalLM.from_config(config_of("phimoe", vocab_size=50, sliding_window=12))
    assert find_unsupported(windowed, trains=True)["packing"] == "the model keeps its window in its mask"


def test_a_model_with_mamba_layers_takes_the_plain_path(tmp_path, alpaca, monkeypatch):
    monkeypatch.setattr("slurmtune_trainer.metrics.evaluator.CHAT_ANSWER_TOKENS", 2)
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
    base = make_model(tmp_path / "base", model_type="bamba", attn_layer_indices=[1], **mamba)
    job_spec = {"evaluation": {"prompts": 3, "maxNewTokens": 4}}
    report = Stages(tmp_path, base, alpaca, job_spec, lora={"targets": ["q_proj", "up_proj"]}).finish()
    assert report.plan.skipped_savings["packing"] == "some layers are no plain attention"
    assert report.scores.tuned.loss < report.scores.base.loss
    assert report.scores.prompts == 3


@pytest.mark.parametrize(
    ("recipe", "hardware", "used", "skipped"),
    [
        ({}, {}, {"flashAttention", "fusedLora"}, {"compiledLayers"}),
        ({"training": {"maxSteps": 10**9, "batchSize": 1000}}, {}, {"flashAttention", "compiledLayers"}, set()),
        ({"lora": {"dropout": 0.1}}, {"emulated": True}, {"packing", "fusedLora"}, {"sharedPrefix"}),
        ({"lora": {"overrides": {"use_dora": True}}}, {"gpus": 0}, {"sharedPrefix"}, {"fusedLora"}),
        ({"method": "qlora"}, {"gpus": 0}, {"fusedLora"}, set()),
    ],
    ids=["a short run", "a long run", "dropout", "DoRA", "QLoRA"],
)
def test_the_plan_names_the_optimizations(tmp_path, model, alpaca, recipe, hardware, used, skipped):
    stages = Stages(tmp_path, model, alpaca, **recipe)
    stages.run("prepare")
    optimizations = optimizations_of(stages.workspace.load_prepared(), Hardware(**hardware), Layout(Mesh(), 8192, 0))
    assert used <= set(optimizations.used)
    assert optimizations.skipped.keys() == skipped
