import re
import shutil

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from slurmtune_api.graders import Grader
from slurmtune_trainer.reporting.card import render_card
from support.report_data import answers, as_first_released, contents, fullest, recipe, report_data, scored


def test_the_hub_can_read_the_front_matter():
    adapter, model = (ModelCard(render_card(report_data(), kind)) for kind in ("adapter", "model"))
    assert (adapter.data.base_model, adapter.data.library_name) == ("Qwen/Qwen3-8B", "peft")
    assert adapter.data.datasets == ["Salesforce/xlam-function-calling-60k"]
    assert (model.data.library_name, model.data.base_model_relation) == ("transformers", "finetune")


def test_the_card_leads_with_the_headline_and_lists_every_score():
    run = fullest()
    lead, _, rest = render_card(run, "adapter").partition("## Use")
    assert "**Grader answer: 48.8% → 71.2%** on 240 prompts. The tuned model is better, but fails the gate." in lead
    assert "tuning fixed 91 and broke 37" in lead and "Got worse: mmlu" in lead
    tables = re.split("### On .*", rest.partition("## Training")[0])
    for table, part in zip(tables, [run.scores, *run.scores.datasets.values()], strict=True):
        assert len(re.findall(r"\| (?:better|worse|unclear), ", table)) == len(part.tuned.measured())
    assert re.search(r"\| Benchmark mmlu \| 68.0% .* \| 50.0% .* \| 100 \| worse, -18.0 points .*acc_norm", tables[0])
    assert "without 6 that the grader failed on" in tables[0]


def test_scores_of_the_first_release_are_listed_with_no_verdict():
    text = render_card(as_first_released(report_data()), "model")
    assert "**Exact calls: 15.0% → 80.0%** on 20 prompts.\n" in text
    assert "| Valid calls | 15.0% (5.2% to 36.0%) | 80.0% (58.4% to 91.9%) |  | +65.0 points |" in text


def test_the_card_holds_nothing_private():
    spec = recipe(
        model={"source": "/secret/model", "chatTemplateKwargs": {"enable_thinking": False, "persona": "a secret"}},
        datasets=[{"source": "/secret/rows.jsonl"}, {"source": "https://secret.example/rows?key=secret"}],
    )
    graders = [
        Grader(name="judge", type="judge", url="https://secret.example", model="secret", prompt="secret"),
        Grader(name="mine", type="python", source="/secret.py", extract="secret", reference="secret"),
    ]
    run = scored(
        [answers(f"secret {number % 2}", "secret", "secret 0", "secret?", dataset="tickets") for number in range(9)],
        {grader.name: [(0, "/secret.py cannot be read"), *[(0, 1)] * 8] for grader in graders},
        recipe=spec,
        base_model="/secret/model",
        graders=graders,
        warnings=["secret.csv: fields left out: secret."],
        contents=contents(first_row="secret"),
    )
    assert not re.search("secret|/data", text := render_card(run, "adapter"))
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
