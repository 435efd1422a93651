"""What prepare gives vLLM for big models, and what it refuses before a GPU is held."""

import json
import sys
from itertools import pairwise

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurmtune_trainer.core.errors import InputError
from support.adapters import recipe_of, write_adapter
from support.endpoints import Endpoint, client_of
from support.families import make_family
from support.tiny import make_model

pytestmark = pytest.mark.slow


def command_for(folder, model, **spec):
    Endpoint(folder, job_spec={"runtime": {"vllmPython": sys.executable}}, engine="vllm", model=model, **spec).prepare()
    return json.loads((folder / "directory/menu.json").read_text())["vllm"]


def with_adapter(folder, base, **lora):
    write_adapter(folder / "adapter", base, recipe_of(base, **lora))
    return {"source": str(base), "adapter": str(folder / "adapter")}


def test_the_context_shrinks_to_what_fits_unless_one_is_given(tmp_path, model):
    command = command_for(tmp_path, {"source": str(model)}, engineArgs=["--max-model-len", "99"])
    assert [value for flag, value in pairwise(command) if flag == "--max-model-len"] == ["auto", "99"]


@pytest.mark.parametrize(("lora", "is_fused"), [({}, True), ({"targets": ["q_proj"]}, False)])
def test_an_adapter_of_fused_experts_is_declared_as_one(tmp_path, lora, is_fused):
    model = with_adapter(tmp_path, make_family(tmp_path / "base", "Qwen3 MoE"), **lora)
    command = command_for(tmp_path, model)
    module = json.loads(dict(pairwise(command))["--lora-modules"])
    assert (module["path"], module.get("is_3d_lora_weight", False)) == (model["adapter"], is_fused)
    assert ("--enable-mixed-moe-lora-format" in command) == is_fused


@pytest.mark.parametrize(
    ("family", "lora", "words"),
    [
        ("Nemotron-H", {}, "experts or the router of a nemotron_h model"),
        ("Qwen3 MoE", {"targets": ["down_proj"]}, "only one of the experts' two matrices"),
        (None, {"overrides": {"init_lora_weights": "pissa"}}, "init_lora_weights"),
    ],
)
def test_an_adapter_that_vllm_would_misread_is_refused(tmp_path, family, lora, words):
    base = make_family(tmp_path / "base", family) if family else make_model(tmp_path / "base")
    with pytest.raises(InputError, match=f"{words}. Serve its merged model"):
        command_for(tmp_path, with_adapter(tmp_path, base, **lora))


def test_gpt_oss_is_served_only_as_published(tmp_path):
    published = make_family(tmp_path / "published", "gpt-oss in MXFP4")
    assert str(published) in command_for(tmp_path, {"source": str(published)})
    for tuned in [
        with_adapter(tmp_path, published, targets=["q_proj"]),
        {"source": str(make_family(tmp_path / "merged", "gpt-oss"))},
        {"source": str(published), "chatTemplateKwargs": {"reasoning_effort": "low"}},
    ]:
        with pytest.raises(InputError, match=r"ignores the chat template of gpt-oss.*engine to transformers") as error:
            command_for(tmp_path, tuned)
        assert error.value.reason == "EngineUnfit"


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
def test_the_other_engine_serves_the_experts_adapter_of_gpt_oss(tmp_path):
    model = with_adapter(tmp_path, base := make_family(tmp_path / "base", "gpt-oss"))
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer("Weather in Lima", return_tensors="pt")
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), model["adapter"])
    expected = tokenizer.decode(tuned.generate(**prompt, max_new_tokens=6)[0, prompt.input_ids.shape[1] :])
    answers = []

    def visit(address):
        name = client_of(address).models.list().data[0].id
        question = {"model": name, "prompt": "Weather in Lima", "max_tokens": 6, "temperature": 0}
        answers.append(client_of(address).completions.create(**question).choices[0].text)

    (endpoint := Endpoint(tmp_path, model=model)).prepare()
    endpoint.serve(visit)
    assert answers == [expected]
