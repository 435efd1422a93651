"""The merge, layer by layer, against PEFT's of the whole model in fp32."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from slurmtune_trainer.core.integrity import is_intact
from slurmtune_trainer.modeling import merge
from slurmtune_trainer.modeling.loading import load_weights
from support.adapters import recipe_of, write_adapter
from support.families import FAMILIES, make_family
from support.merge_memory import peak_of_merge
from support.tiny import make_model, weights_of
from support.whole_run import logits

ALWAYS = ["Qwen3 MoE in FP8", "gpt-oss in MXFP4"]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _a_pass_for_each_layer(monkeypatch):
    monkeypatch.setattr(merge, "_PART_BYTES", 1)


def assert_rounded_once(merged, base, adapter, recipe, dtype):
    whole = load_weights(base, recipe, dtype=dtype).float()
    before = {name: weight.clone() for name, weight in whole.state_dict().items()}
    expected = PeftModel.from_pretrained(whole, adapter).merge_and_unload().state_dict()
    found = load_weights(merged, recipe, dtype="auto").state_dict()
    assert found.keys() == expected.keys()
    assert any(not torch.equal(expected[name], before[name]) for name in before)
    for name in found:
        weight, wanted = found[name].bfloat16(), expected[name].bfloat16()
        # Products that are summed in another order can fall on the other side of a rounding border.
        assert (weight != wanted).sum() <= weight.numel() / 1000, name
        torch.testing.assert_close(weight, wanted, rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ALWAYS else pytest.mark.extended) for name in FAMILIES]
)
def test_each_family_gets_pefts_sum_rounded_once(tmp_path, name):
    base, adapter, merged = make_family(tmp_path / "base", name), tmp_path / "adapter", tmp_path / "merged"
    write_adapter(adapter, base, recipe := recipe_of(base))
    merge.write_merged(base, adapter, recipe, merged, in_16_bits=True)

    is_quantized = FAMILIES[name].storage in ("fp8", "mxfp4")
    assert_rounded_once(merged, base, adapter, recipe, torch.bfloat16 if is_quantized else torch.float32)
    assert len(list(merged.glob("*.safetensors"))) > 2
    assert is_intact(merged, "weights")
    config = AutoConfig.from_pretrained(merged)
    assert (config.dtype, hasattr(config, "quantization_config")) == (torch.bfloat16, False)
    assert FAMILIES[name].storage or weights_of(merged).keys() == weights_of(base).keys()


@pytest.mark.extended
@pytest.mark.parametrize("overrides", [{"use_dora": True}, {"use_rslora": True, "rank_pattern": {"up_proj": 3}}])
def test_a_checkpoint_in_torchs_format_and_pefts_variants_merge(tmp_path, overrides):
    base, adapter, merged = make_model(tmp_path / "base"), tmp_path / "adapter", tmp_path / "merged"
    torch.save(weights_of(base), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    write_adapter(adapter, base, recipe := recipe_of(base, overrides=overrides))
    merge.write_merged(base, adapter, recipe, merged, in_16_bits=True)
    assert_rounded_once(merged, base, adapter, recipe, torch.float32)


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:Setting `save_embedding_layers`", "ignore:PiSSA")
@pytest.mark.parametrize(
    ("lora", "token", "stays_tied"),
    [
        pytest.param({}, None, True, marks=pytest.mark.extended),
        ({}, 5, True),
        pytest.param({"overrides": {"init_lora_weights": "pissa"}}, None, True, marks=pytest.mark.extended),
        ({"targets": ["lm_head", "q_proj"]}, None, False),
        pytest.param({"targets": ["embed_tokens", "q_proj"]}, None, False, marks=pytest.mark.extended),
        ({"overrides": {"modules_to_save": ["lm_head"]}}, None, False),
    ],
    ids=["plain", "a trained token", "PiSSA", "LoRA on the head", "LoRA on the embeddings", "a trained head"],
)
def test_a_model_with_tied_embeddings_answers_as_with_the_adapter(tmp_path, lora, token, stays_tied):
    base, merged = make_model(tmp_path / "base", tie_word_embeddings=True), tmp_path / "merged"
    expected = write_adapter(tmp_path / "adapter", base, recipe := recipe_of(base, **lora), token)
    merge.write_merged(base, tmp_path / "adapter", recipe, merged, in_16_bits=False)
    model = AutoModelForCausalLM.from_pretrained(merged)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)
    assert model.config.tie_word_embeddings == ("lm_head.weight" not in weights_of(merged)) == stays_tied


@pytest.mark.extended
def test_the_memory_of_a_merge_does_not_grow_with_the_layers(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "num_experts_per_tok": 2}
    sizes |= {"vocab_size": 600, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    layer_bytes, peaks = 2 * 3 * 8 * 512 * 512, []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["slurmtune_trainer.stages.train"])
    for layers in (2, 8):
        config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=layers, **sizes)
        base, adapter, merged = (tmp_path / f"{name}-{layers}" for name in ("base", "adapter", "merged"))
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
        write_adapter(adapter, base, recipe_of(base, rank=64))
        with ProcessPoolExecutor(1, context) as pool:
            peaks.append(pool.submit(peak_of_merge, base, adapter, recipe_of(base), merged).result())
    assert layer_bytes < peaks[0]
    assert peaks[1] < peaks[0] + 2 * layer_bytes
