"""model.addTokens, from prepare to an endpoint. Plain Transformers and PEFT, on the original model, are the judges."""

import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners.trainable_tokens import TrainableTokensLayer
from pydantic import ValidationError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from slurmtune_api.recipe import Lora
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.modeling.lora import add_adapter, lora_config
from slurmtune_trainer.stages import train
from slurmtune_trainer.stages.lineage import inherit_from_parent
from support.endpoints import Endpoint, client_of
from support.families import FAMILIES, make_family
from support.objects import an_endpoint
from support.predictions import lines, prediction
from support.ranks import in_chunks
from support.stages import Stages, terminate
from support.tiny import assert_same_weights, config_of, make_model, make_tokenizer, weights_of, write_jsonl

pytestmark = pytest.mark.slow
NEW, SIZE = ["<north>", "<south>"], len(make_tokenizer())
ROWS = [{"prompt": f"Trip {n}: {('Oslo', 'Lima')[n % 2]}", "completion": NEW[n % 2]} for n in range(24)]
QUESTION = [{"role": "user", "content": ROWS[1]["prompt"]}]
INPUT = torch.tensor([[20, SIZE, 30, SIZE + 1, 40]])
MERGED = {"evaluation": {"maxNewTokens": 3}, "output": {"merge": True}}
BRIEF = {"training": {"maxSteps": 3, "batchSize": 3}, "data": {"holdoutRows": 2}}
TIED, SPARE = {"tie_word_embeddings": True}, {"vocab_size": SIZE + 8}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, model, rows):
    """It has learned when to write each token."""
    training = {"maxSteps": 40, "batchSize": 4, "learningRate": 2e-2}
    stages = with_tokens(tmp_path_factory.mktemp("parent"), model, rows, training=training)
    stages.report = stages.finish()
    return stages


def with_tokens(root, base, rows, tokens=NEW, job_spec=MERGED, **recipe):
    source = base if isinstance(base, dict) else {"source": str(base)}
    return Stages(root, source | {"addTokens": tokens}, rows, job_spec, **BRIEF | recipe)


def child_of(parent, root, rows, **recipe):
    fields = MERGED | {"parent": str(parent.workspace.results)}
    return with_tokens(root, {"fromRun": "parent"}, rows, recipe.pop("tokens", []), fields, **recipe)


def by_card(folder):
    code = re.search("```python\n(.*?)messages =", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('path = "."', f"path = {str(folder)!r}"), names := {})
    return names["model"].float(), names["tokenizer"]


@torch.no_grad()
def logits(model, tokens=INPUT):
    return model.eval()(input_ids=tokens).logits


def answer_of(model, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=3)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True)


def finish_and_keep_the_model(stages, monkeypatch):
    kept, publish = [], train.publish_result
    monkeypatch.setattr(train, "publish_result", lambda model, *rest: (kept.append(model), publish(model, *rest)))
    return stages.finish(), kept[0]


def test_the_tokens_are_learned_and_every_way_of_loading_writes_them(parent):
    scores, adapter = parent.report.scores, parent.result
    assert scores.tuned.accuracy == 1 > scores.base.accuracy
    assert any("new tokens untrained" in warning for warning in parent.report.warnings)
    assert parent.report.plan.trainable_parameters == sum(weight.numel() for weight in weights_of(adapter).values())
    automatic = AutoPeftModelForCausalLM.from_pretrained(adapter), AutoTokenizer.from_pretrained(adapter)
    for model, tokenizer in (by_card(adapter), by_card(parent.workspace.model), automatic):
        assert tokenizer.encode("".join(NEW), add_special_tokens=False) == [SIZE, SIZE + 1]
        assert answer_of(model, tokenizer) == "<south>"


def _case(name, *values, extended=True):
    return pytest.param(*values, id=name, marks=[pytest.mark.extended] if extended else [])


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        _case("tied", "lora", TIED, extended=False),
        _case("spare rows", "lora", SPARE),
        _case("too few spare rows", "lora", TIED | {"vocab_size": SIZE + 1}),
        _case("an id without a row", "lora", {"vocab_size": SIZE - 1}),
        _case("a head with a bias", "lora", {"model_type": "phi"}),
        _case("qlora", "qlora", {"hidden_size": 64}),
        _case("qlora, tied", "qlora", TIED | {"hidden_size": 64}),
        _case("full", "full", SPARE, extended=False),
        _case("full, tied", "full", TIED),
    ],
)
def test_the_result_is_the_trained_model_also_after_a_stop(tmp_path, monkeypatch, rows, method, changes):
    base = make_model(tmp_path / "base", **changes)
    unbroken, broken = (with_tokens(tmp_path / name, base, rows, method=method) for name in "ab")
    report, trained = finish_and_keep_the_model(unbroken, monkeypatch)
    assert report.scores.tuned.loss < report.scores.base.loss
    start = AutoModelForCausalLM.from_pretrained(unbroken.workspace.load_prepared().start.model)
    loaded, merged = by_card(unbroken.result)[0], by_card(unbroken.workspace.model)[0]
    assert merged.config.vocab_size == max(changes.get("vocab_size", 0), SIZE + 2)
    assert merged.config.tie_word_embeddings == ("tie_word_embeddings" in changes)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after, in_merged = (getattr(one, table)().weight for one in (start, loaded, merged))
        assert (after != before).any(1)[SIZE : SIZE + 2].all()
        torch.testing.assert_close(after, getattr(trained, table)().weight, rtol=0, atol=0)
        torch.testing.assert_close(in_merged, after, rtol=2**-8, atol=0)
    if method != "qlora":
        torch.testing.assert_close(logits(loaded), logits(trained), rtol=0, atol=1e-4)

    with pytest.raises(StageError, match="Stopped at step 2"):
        broken.train(at_step={2: terminate})
    shutil.rmtree(broken.root / "cache")
    assert_same_weights(broken.train(), unbroken.result, exactly=True, moved=-1)


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "Gemma 3n"])
def test_every_family_takes_them(tmp_path, monkeypatch, rows, name):
    family = FAMILIES[name]
    if name == "Gemma 4":  # as published, its tables have equally many rows
        size = len(AutoTokenizer.from_pretrained(make_family(tmp_path / "sized", name)))
        monkeypatch.setitem(FAMILIES, name, family._replace(text=family.text | {"vocab_size_per_layer_input": size}))
    stages = with_tokens(tmp_path, make_family(tmp_path / "base", name), rows)
    report, trained = finish_and_keep_the_model(stages, monkeypatch)
    assert report.scores.tuned.loss < report.scores.base.loss
    assert not any("start-up" in why for why in report.plan.skipped_savings.values())
    loaded, tokenizer = by_card(stages.result)
    tokens = torch.tensor([tokenizer.encode("Oslo<north> Lima<south> Perth")])
    expected = logits(trained, tokens)
    for model, share in ((loaded, 0.05 if family.storage else 1e-4), (by_card(stages.workspace.model)[0], 0.1)):
        assert (logits(model, tokens) - expected).norm(dim=-1).median() < share * expected.norm(dim=-1).median()


@pytest.mark.parametrize("changes", [{}, TIED, {"model_type": "phi"}, {"model_type": "gemma2"}], ids=str)
def test_our_pass_over_the_rows_has_the_gradients_of_pefts(changes):
    config = config_of(**{"model_type": "llama", "vocab_size": SIZE + 2} | changes)
    base = AutoModelForCausalLM.from_config(config)
    model = add_adapter(base, lora_config(base, Lora(), 3, new_rows=[SIZE, SIZE + 1]), seed=0).eval()
    rows = [weight for name, weight in model.named_parameters() if "trainable_tokens" in name]
    for weight in rows:
        weight.data += torch.randn_like(weight)

    def outcome():
        output = model(input_ids=INPUT, labels=INPUT)
        return output.logits, torch.autograd.grad(output.loss, rows)

    ours = outcome()
    assert [vars(layer).pop("forward") for layer in model.modules() if isinstance(layer, TrainableTokensLayer)]
    torch.testing.assert_close(ours, outcome())


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("method", "strategy", "changes"),
    [
        _case("lora, fsdp", "lora", "fsdp", {}),
        _case("lora, fsdp, tied", "lora", "fsdp", TIED),
        _case("lora, ddp", "lora", "ddp", {}),
        _case("qlora, ddp", "qlora", "ddp", {"hidden_size": 64}),
        _case("full, fsdp", "full", "fsdp", {}),
        _case("full, fsdp, tied", "full", "fsdp", TIED),
    ],
)
def test_ranks_with_a_chunked_loss_train_what_one_does(tmp_path, rows, method, strategy, changes):
    base = make_model(tmp_path / "base", **changes)
    snapshots = {"checkpoint": {"snapshots": 2}}  # gathering one must leave the tables usable
    alone, ranks = (with_tokens(tmp_path / name, base, rows, NEW, snapshots, method=method) for name in "ab")
    alone.train()
    ranks.run("prepare")
    assert ranks.train_on_ranks(2, 1, strategy, in_chunks) == ["Stopped at step 1."] * 2
    assert ranks.train_on_ranks(2, None, strategy, in_chunks) == ["done"] * 2
    assert ranks.losses == pytest.approx(alone.losses, abs=1e-4)
    assert_same_weights(ranks.result, alone.result, exactly=False, moved=1e-3)


@pytest.mark.parametrize("form", ["shards", "pytorch_model.bin"])
def test_a_row_starts_as_the_mean_of_its_pieces_and_other_files_are_links(tmp_path, model, rows, form):
    base, original = shutil.copytree(model, tmp_path / "base"), weights_of(model)
    (base / "model.safetensors").unlink()
    if form == "shards":
        AutoModelForCausalLM.from_pretrained(model).save_pretrained(base, max_shard_size="64KB")
    else:
        torch.save(original, base / form)
    (stages := with_tokens(tmp_path, base, rows)).run("prepare")
    (folder,) = (tmp_path / "cache/models").iterdir()
    assert any(path.is_symlink() for path in folder.iterdir()) == (form == "shards")
    pieces = [AutoTokenizer.from_pretrained(base).encode(token) for token in NEW]
    for name, weight in (
        AutoModelForCausalLM.from_pretrained(stages.workspace.load_prepared().start.model).state_dict().items()
    ):
        added = [original[name][ids].mean(0, keepdim=True) for ids in pieces if len(original[name]) == SIZE]
        torch.testing.assert_close(weight, torch.cat([original[name], *added]))


def test_the_tokens_decide_the_fingerprint_and_those_in_no_row_are_counted(tmp_path, model, rows):
    reports = [with_tokens(tmp_path, model, rows, tokens).run("prepare") for tokens in ([], NEW, [*NEW, "<|im", "東"])]
    assert len({report.fingerprint for report in reports}) == 3
    assert reports[0].fingerprint == Stages(tmp_path, model, rows, **BRIEF).run("prepare").fingerprint
    assert reports[0].data.tokens > reports[1].data.tokens == reports[2].data.tokens
    unseen = "No row has 2 of the new tokens, such as model.addTokens[2], so those are not learned."
    assert [unseen in (report.warnings or []) for report in reports] == [False, False, True]


def test_a_new_end_of_turn_ends_answers_and_other_data_is_scored_with_it(tmp_path, model, rows):
    (template := tmp_path / "own.jinja").write_text("{% for one in messages %}{{ one.content }}<over>{% endfor %}")
    scored = {"evaluation": {"maxNewTokens": 2, "datasets": [{"source": str(rows)}]}}
    stages = with_tokens(tmp_path, {"source": str(model), "chatTemplate": str(template)}, rows, ["<over>"], scored)
    assert stages.finish().scores.rows == len(ROWS)
    assert GenerationConfig.from_pretrained(stages.result).eos_token_id[0] == SIZE
    assert AutoTokenizer.from_pretrained(stages.result).decode([SIZE], skip_special_tokens=True) == ""


@pytest.mark.parametrize(
    "recipe",
    [
        _case("lora", {}, extended=False),
        _case("full, with one more", {"method": "full", "tokens": ["<east>"]}, extended=False),
        _case("full", {"method": "full"}),
        _case("evaluate", {"task": "evaluate"}),
    ],
)
def test_a_child_starts_with_what_its_parent_learned(tmp_path, parent, rows, recipe):
    child = child_of(parent, tmp_path, rows, training={"maxSteps": 1, "learningRate": 1e-5}, **recipe)
    scores = child.finish().scores
    assert scores.tuned.accuracy == 1
    if child.recipe.trains:
        assert scores.base.accuracy == 1
        model, tokenizer = by_card(child.result)
        assert len(tokenizer) == model.config.vocab_size == SIZE + 2 + len(child.recipe.model.add_tokens)
        assert answer_of(model, tokenizer) == "<south>"


def test_a_copy_of_the_adapter_predicts_on_the_original_model(tmp_path, parent, model):
    adapter = shutil.copytree(parent.result, tmp_path / "copy")
    stages = prediction(tmp_path / "run", {"source": str(model), "adapter": str(adapter)}, ROWS[:2])
    stages.finish()
    assert [line["prediction"] for line in lines(stages)] == NEW


def test_a_child_needs_no_cache_but_the_model_that_its_parent_had(tmp_path, rows):
    first = with_tokens(tmp_path / "parent", base := make_model(tmp_path / "base"), rows)
    first.train()
    make_model(base, seed=1)
    with pytest.raises(InputError, match="base has changed since"):
        child_of(first, tmp_path / "child", rows).run("prepare")
    make_model(base)
    shutil.rmtree(first.root / "cache")
    assert child_of(first, tmp_path / "child", rows).run("prepare").next == "train"


def test_a_plan_before_the_parent_has_run_has_its_tokens(tmp_path, model, rows):
    earlier = with_tokens(tmp_path, model, rows).recipe
    for task, tokens in {"dpo": NEW, "predict": []}.items():
        child = Stages(tmp_path, {"fromRun": "parent"}, rows, task=task).recipe
        assert inherit_from_parent(child, earlier, earlier.model.choices()).model.add_tokens == tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
@pytest.mark.parametrize("changes", [_case("untied", {}, extended=False), _case("tied", TIED), _case("spare", SPARE)])
def test_each_model_of_an_endpoint_answers_as_it_does_alone(tmp_path, rows, changes):
    base, runs = make_model(tmp_path / "base", **changes), {}
    for name, tokens in {"two": NEW, "none": [], "three": ["<east>", *NEW[::-1]]}.items():
        runs[name] = with_tokens(tmp_path / name, base, rows, tokens, {"evaluation": {"prompts": 0}})
        runs[name].finish()
    alone = {name: by_card(run.result) for name, run in runs.items()}
    alone[str(base)] = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    (endpoint := Endpoint(tmp_path / "endpoint", runs)).prepare()

    def visit(address):
        for name, (model, tokenizer) in [*alone.items()] * 2:
            prompt = tokenizer("Oslo<north> Lima<south>", return_tensors="pt")
            asked = {"model": name, "prompt": "Oslo<north> Lima<south>", "max_tokens": 8, "temperature": 0}
            reply = client_of(address).completions.create(**asked)
            written = model.generate(**prompt, max_new_tokens=8)[0, reply.usage.prompt_tokens :]
            assert reply.usage.prompt_tokens == prompt["input_ids"].shape[1]
            assert reply.choices[0].text == tokenizer.decode(written).removesuffix("<|im_end|>")

    endpoint.serve(visit)
    with pytest.raises(InputError, match=r"embeddings of new .* Serve its merged model"):
        Endpoint(tmp_path / "vllm", {"two": runs["two"]}, engine="vllm").prepare()


@pytest.mark.parametrize(
    ("tokens", "recipe", "message"),
    [
        ([""], {}, r"addTokens\[0\], '', is empty"),
        (["<a>", " \n"], {}, r"addTokens\[1\], ' \\n', is empty or only white space"),
        (["<a>", "<b>", "<a>"], {}, r"addTokens\[2\], '<a>', is also at \[0\]"),
        (["<|im_end|>"], {}, "is a token already"),
        ([" Oslo"], {}, "is a token already"),
        ([".<|im_end|>"], {}, "holds the special token"),
        (["<café>"], {}, "would come out of this tokenizer as"),
        (NEW, {"lora": {"targets": ["q_proj", "lm_head"]}}, "lm_head itself. Take it out of lora.targets"),
        (NEW, {"lora": {"overrides": {"modules_to_save": ["embed_tokens"]}}}, "out of modules_to_save"),
        (NEW, {"lora": {"overrides": {"trainable_token_indices": [1]}}}, "out of trainable_token_indices"),
    ],
)
def test_bad_tokens_are_refused_in_prepare(tmp_path, model, rows, tokens, recipe, message):
    with pytest.raises(InputError, match=message):
        with_tokens(tmp_path, model, rows, tokens, **recipe).run("prepare")


def test_what_cannot_take_tokens_is_refused(tmp_path, parent, model, rows):
    with pytest.raises(InputError, match="is a token already, of the model or from an earlier run"):
        child_of(parent, tmp_path, rows, tokens=NEW).run("prepare")
    with pytest.raises(InputError, match="an earlier adapter keeps the tokens that it has"):
        child_of(parent, tmp_path, rows, tokens=["<east>"]).run("prepare")
    with pytest.raises(InputError, match="Use the tokenizer that belongs"):
        with_tokens(tmp_path, make_model(tmp_path / "small", vocab_size=300), rows).run("prepare")
    with pytest.raises(InputError, match="cannot take new tokens"):
        with_tokens(tmp_path, make_family(tmp_path / "gemma", "Gemma 3n"), rows).run("prepare")
    with pytest.raises(ValidationError, match="addTokens is for tasks that train"):
        with_tokens(tmp_path, model, rows, task="predict")
    with pytest.raises(ValidationError, match="addTokens is for runs"):
        an_endpoint(model={"source": str(model), "addTokens": NEW})
