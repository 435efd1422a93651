"""QLoRA, full tuning, the 8-bit optimiser, and merging."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import size_of, temporary_path
from slurmtune_trainer.modeling.loading import load_base
from support.stages import Stages, terminate
from support.tiny import alpaca_rows, assert_same_weights, logits_of, make_model, weights_of, write_jsonl

pytestmark = pytest.mark.slow
QUICK = {"evaluation": {"prompts": 0}}
MERGED = QUICK | {"output": {"merge": True}}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """bitsandbytes leaves the moments of small tensors in 32 bits."""
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128, initializer_range=0.1)


@pytest.mark.parametrize(
    "recipe",
    [{"method": "qlora"}, {"method": "full"}, {"method": "full", "training": {"optimizer": "adamw8bit"}}],
    ids=["qlora", "full", "adamw8bit"],
)
def test_each_method_learns_and_resumes_bit_for_bit(tmp_path, wide, alpaca, recipe):
    unbroken, broken = (Stages(tmp_path / name, wide, alpaca, QUICK, **recipe) for name in ("unbroken", "broken"))
    report = unbroken.finish()
    assert report.scores.tuned.loss < report.scores.base.loss
    assert report.files == [unbroken.result.name, "report.html"]
    assert (logits_of(unbroken.result) - logits_of(wide)).abs().max() > 0.01

    with pytest.raises(StageError, match="Stopped at step 3"):
        broken.train(at_step={3: terminate})
    if recipe["method"] == "full":  # the rest is the format's own, per tensor
        assert 1 < size_of(broken.workspace.scratch) / (report.plan.checkpoint_gib * 2**30) < 1.6
    assert_same_weights(broken.train(), unbroken.result, exactly=True)


def test_qlora_trains_on_four_bits_and_merges_into_the_sixteen(tmp_path, wide, alpaca):
    stages = Stages(tmp_path, wide, alpaca, MERGED, method="qlora")
    assert stages.finish().files == ["adapter", "model", "report.html"]
    layer = load_base(wide, stages.recipe, torch.device("cpu")).model.layers[0].mlp.up_proj
    assert (layer.weight.quant_state.quant_type, layer.weight.nbytes) == ("nf4", 64 * 128 // 2)

    expected = AutoPeftModelForCausalLM.from_pretrained(stages.result).merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(weights_of(stages.workspace.model), expected, rtol=0, atol=0)
    config = json.loads((stages.workspace.model / "config.json").read_text())
    assert (config["dtype"], "quantization_config" in config) == ("bfloat16", False)
    assert AutoTokenizer.from_pretrained(stages.workspace.model).chat_template
    assert {path.stat().st_mode & 0o044 for path in stages.workspace.model.iterdir()} == {0o044}


def test_a_merge_that_is_asked_for_later_needs_no_gpu(tmp_path, model, alpaca):
    stages = Stages(tmp_path, model, alpaca, QUICK)
    scores = stages.finish().scores
    report = stages.run("prepare", **MERGED)
    assert (report.next, report.scoring_gpus) == ("evaluate", 0)
    (left_by_a_killed_job := temporary_path(stages.workspace.model, "earlier")).mkdir()
    assert stages.run("evaluate", **MERGED).scores == scores
    assert not left_by_a_killed_job.exists()
    torch.testing.assert_close(logits_of(stages.workspace.model), logits_of(stages.result), rtol=0, atol=0.15)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_a_base_model_that_never_learned_its_end_token_learns_to_stop(tmp_path, tied):
    base = make_model(tmp_path / "base", eos="<|endoftext|>", tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained(base)
    end, weights = tokenizer.convert_tokens_to_ids("<|im_end|>"), weights_of(base)
    for name in {"lm_head.weight", "model.embed_tokens.weight"} & weights.keys():
        weights[name][[end, tokenizer.convert_tokens_to_ids("<|end|>")]] = 0
    save_file({name: weight.clone() for name, weight in weights.items()}, base / "model.safetensors")
    rows = write_jsonl(tmp_path / "rows.jsonl", [row | {"output": "Oslo"} for row in alpaca_rows()])
    job_spec = {"output": {"merge": True}, "evaluation": {"maxNewTokens": 12}}
    stages = Stages(tmp_path, base, rows, job_spec, training={"maxSteps": 30, "batchSize": 2, "learningRate": 2e-2})
    scores = stages.finish().scores
    assert scores.base.capped_answers > scores.tuned.capped_answers == 0

    question = [{"role": "user", "content": "Trip 1: list it backwards.\n\nLima"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(stages.workspace.model).generate(**prompt, max_new_tokens=12)
    assert tokenizer.decode(written[0]).endswith("assistant\nOslo<|im_end|>")
    assert end in GenerationConfig.from_pretrained(stages.result).eos_token_id
