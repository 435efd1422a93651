import re
import shutil

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from slurmtune_trainer.reporting.card import render_card
from support.report_data import recipe, report_data


def test_the_hub_can_read_the_front_matter():
    adapter, model = (ModelCard(render_card(report_data(), kind)) for kind in ("adapter", "model"))
    assert (adapter.data.base_model, adapter.data.library_name) == ("Qwen/Qwen3-8B", "peft")
    assert adapter.data.datasets == ["Salesforce/xlam-function-calling-60k"]
    assert (model.data.library_name, model.data.base_model_relation) == ("transformers", "finetune")
    assert "| Valid calls | 15.0% (14.4% to 16.2%) | 80.0% (76.8% to 81.8%) | 170 |" in model.text


def test_the_card_holds_nothing_private():
    spec = recipe(
        model={"source": "/secret/model", "chatTemplateKwargs": {"enable_thinking": False, "persona": "a secret"}},
        datasets=[{"source": "/secret/rows.jsonl"}, {"source": "https://secret.example/rows?key=secret"}],
    )
    text = render_card(report_data(recipe=spec, base_model="/secret/model"), "adapter")
    assert not re.search("secret|Oslo", text)
    assert not {"base_model", "datasets"} & set(ModelCard(text).data.to_dict())
    assert "enable_thinking=False" in text
    assert "not shown here: persona" in text


def test_a_model_from_scratch_claims_no_base_and_needs_no_scores():
    spec = recipe(task="pretrain", model={"source": "Qwen/Qwen3-8B", "fromScratch": True})
    card = ModelCard(render_card(report_data(recipe=spec, scores=None, trained=None), "model"))
    assert card.data.base_model is None
    assert "random weights" in card.text
    assert not re.search("## Scores|apply_chat_template", card.text)


def test_text_cannot_break_a_table():
    text = render_card(report_data(recipe=recipe(lora={"targets": ["q_proj", "a|b\n<img>"]})), "adapter")
    assert r"| Layers | q_proj, a\|b \<img\> |" in text


@pytest.mark.parametrize(("kind", "task"), [("adapter", "sft"), ("model", "sft"), ("model", "pretrain")])
def test_the_snippet_runs_and_stops_at_the_end_tokens_beside_it(tmp_path, monkeypatch, model, kind, task):
    tokenizer = AutoTokenizer.from_pretrained(model)
    if kind == "adapter":
        base = AutoModelForCausalLM.from_pretrained(model)
        get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
    else:
        shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    GenerationConfig(eos_token_id=list(range(len(tokenizer))), pad_token_id=0).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        re.search("```python\n(.*?)```", render_card(report_data(recipe=recipe(task=task)), kind), re.DOTALL)[1], names
    )
    assert names["output"].shape[1] == names["inputs"]["input_ids"].shape[1] + 1
