import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from slurmtune_api.exits import Exit
from slurmtune_api.recipe import Dataset, Recipe
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.data.tokenize.spool import spool_examples
from slurmtune_trainer.hub import fingerprint, model_files
from slurmtune_trainer.planning import checks
from support.stages import Stages
from support.tiny import FORECAST, alpaca_rows, chat_template, make_model, write_jsonl

pytestmark = pytest.mark.slow
UNANSWERED = {"instruction": "Hi", "output": ""}


def fingerprint_of(root, model, rows, **recipe):
    return Stages(root, model, rows, **recipe).run("prepare").fingerprint


def test_fingerprints_never_change(tmp_path):
    """If this fails, every finished run would train again when it is next applied."""
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("weights")
    rows = [
        {"instruction": "Grüß mich.", "input": "Bitte.", "output": "Hallo!"},
        {"query": "Oslo?", "tools": [FORECAST], "answers": [{"name": "forecast", "arguments": {"city": "Oslo"}}]},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
    ]
    dataset = Dataset(source=str(write_jsonl(tmp_path / "rows.jsonl", rows)))
    recipe = Recipe(model={"source": "a/b"}, datasets=[dataset], lora={"rank": 8}, data={"maxLength": 512})
    settings, weights = (
        fingerprint.content_digest(find(tmp_path), tmp_path / "cache")
        for find in (model_files.config_files, model_files.weight_files)
    )
    key = fingerprint.data_key(recipe, "conversations", spool_examples([dataset], io.BytesIO()).digest, settings)
    assert fingerprint.fingerprint(recipe, key, weights, total_steps=1, of_task={}) == "f39b0143c409188c"


def test_a_fingerprint_follows_content_not_paths_or_spelling(tmp_path, model, alpaca):
    moved = shutil.copytree(model, tmp_path / "moved"), shutil.copy(alpaca, tmp_path / "moved.json")
    spelt_out = {"task": "sft", "lora": {"rank": 16, "alpha": 32}, "data": {"maxSkipped": 0.5}}
    assert fingerprint_of(tmp_path, model, alpaca) == fingerprint_of(tmp_path, *moved, **spelt_out)


def test_whatever_decides_the_weights_changes_the_fingerprint(tmp_path, model, alpaca):
    edits = [{}, {"lora": {"rank": 4}}, {"training": {"seed": 1}}, {"data": {"holdoutRows": 3}}]
    found = [fingerprint_of(tmp_path, model, alpaca, **edit) for edit in edits]
    found.append(fingerprint_of(tmp_path, make_model(tmp_path / "other", seed=1), alpaca))
    found.append(fingerprint_of(tmp_path, model, write_jsonl(tmp_path / "fewer.jsonl", alpaca_rows()[1:])))
    assert len(set(found)) == len(found)


def test_prepare_says_what_is_left_and_a_pinned_one_reads_no_input(tmp_path, model):
    data = write_jsonl(tmp_path / "rows.jsonl", alpaca_rows())
    stages = Stages(tmp_path, model, data)
    assert stages.run("prepare").next == "train"
    data.unlink()
    stages.run("train")
    assert stages.run("prepare").next == "evaluate"
    scores = stages.run("evaluate").scores
    assert scores.tuned.loss < scores.base.loss
    assert (scores.rows, scores.prompts) == (8, 8)
    assert (stages.run("prepare").next, stages.run("prepare").scores) == ("done", scores)
    assert stages.run("prepare", evaluation={"prompts": 2}).next == "evaluate"
    assert stages.run("evaluate", evaluation={"prompts": 2}).scores.prompts == 2


def test_a_model_that_changes_after_prepare_is_not_trained(tmp_path, model, alpaca):
    copy = shutil.copytree(model, tmp_path / "model")
    stages = Stages(tmp_path, copy, alpaca)
    before = stages.run("prepare").fingerprint
    make_model(copy, seed=1)
    with pytest.raises(StageError) as raised:
        stages.run("train")
    assert raised.value.code == Exit.FILES_MISSING
    with pytest.raises(InputError, match="has changed since"):
        stages.run("prepare")
    assert stages.run("prepare", fingerprint=None).fingerprint != before


def test_a_purged_cache_is_filled_again_under_the_same_fingerprint(tmp_path, model, alpaca):
    stages = Stages(tmp_path, model, alpaca)
    stages.train()
    shutil.rmtree(tmp_path / "cache")
    assert stages.run("prepare").next == "evaluate"
    assert stages.run("evaluate").scores


def test_the_base_is_scored_without_any_trace_of_the_adapter(tmp_path, model, alpaca):
    def base_score(**recipe):
        stages = Stages(tmp_path, model, alpaca, **recipe)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return stages.finish(evaluation={"prompts": 0}).scores.base

    assert base_score(lora={"rank": 4, "overrides": {"init_lora_weights": "pissa"}}) == base_score()


def test_weights_under_other_names_are_not_replaced_by_random_ones(tmp_path, model, alpaca):
    file = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    save_file({f"_orig_mod.{name}": weight.clone() for name, weight in load_file(file).items()}, file)
    with pytest.raises(InputError, match=r"lacks \d+ weights"):
        Stages(tmp_path, file.parent, alpaca).run("prepare")


def test_skipped_rows_are_counted_and_named(tmp_path, model, caplog):
    rows = [*alpaca_rows(), UNANSWERED, {"instruction": "long " * 300, "output": "yes"}]
    stages = Stages(tmp_path, model, write_jsonl(tmp_path / "rows.jsonl", rows), data={"maxLength": 200})
    data = stages.run("prepare").data
    assert (data.rows, data.train_rows, data.holdout_rows, data.skipped_rows) == (42, 32, 8, 2)
    assert 0 < data.supervised_tokens < data.tokens
    assert "line 42: it is longer than data.maxLength" in caplog.text


GPT2 = {"model_type": "gpt2", "n_positions": 16, "max_position_embeddings": 16, "rope_parameters": None}
MISTAKES = {
    "no answers": ({"rows": [UNANSWERED]}, "NoTrainableTokens", "line 1: it has no assistant answer"),
    "all too long": ({"data": {"maxLength": 16}}, "NoTrainableTokens", r"16 tokens \(the longest row needs \d+\)"),
    "too many skipped": ({"rows": [*alpaca_rows(9), UNANSWERED]}, "TooManySkippedRows", "line 10.*data.maxSkipped"),
    "all held out": ({"data": {"holdoutRows": 40}}, "NoTrainableTokens", "data.holdoutRows"),
    "a misspelt target": ({"lora": {"targets": ["q_proj", "v_prj"]}}, "InvalidLora", "no v_prj. It has down_proj"),
    "an unknown override": ({"lora": {"overrides": {"rnak": 1}}}, "InvalidLora", "rnak"),
    "a frozen adapter": ({"lora": {"overrides": {"inference_mode": True}}}, "InvalidLora", "nothing to train"),
    "quantised": ({"config": {"quantization_config": {"quant_method": "awq"}}}, "InvalidModel", "is quantised"),
    "too few embeddings": ({"config": {"vocab_size": 100}}, "InvalidModel", "only 100 embeddings"),
    "another shape": ({"config": {"intermediate_size": 48}}, "InvalidModel", "lacks 6 weights of its config"),
    "too few positions": ({"config": GPT2}, "InvalidData", "Set data.maxLength to 16"),
    "a missing shard": ({"index": {"weight_map": {"a": "two.safetensors"}}}, "InvalidModel", "two.safetensors"),
    "a small GPU": ({"job_spec": {"hardware": {"memoryBytes": 1000}}}, "ModelTooLarge", "qlora would not fit either"),
    "a small quota": ({"job_spec": {"quota_bytes": 1000}}, "NotEnoughStorage", "storage.quota"),
    "an unmeasurable gate": (
        {"job_spec": {"evaluation": {"gate": [{"metric": "validCalls", "min": 0.5}]}}},
        "InvalidGate",
        "needs a prompt that needs a call",
    ),
    "missing rows to score": (
        {"job_spec": {"evaluation": {"datasets": [{"source": "/no"}]}}},
        "DatasetNotFound",
        "/no",
    ),
    "dpo with no pairs": ({"task": "dpo"}, "InvalidData", "line 1: the task dpo needs a chosen and a rejected"),
    "DoRA on shards": (
        {"lora": {"overrides": {"use_dora": True}}, "job_spec": {"hardware": {"gpus": 2, "strategy": "fsdp"}}},
        "CannotShard",
        "this kind of adapter",
    ),
    "no weights": ({"remove": "*.safetensors"}, "InvalidModel", "no safetensors"),
    "no tokenizer": ({"remove": "tokenizer*"}, "InvalidModel", "tokenizer"),
    "no config": ({"remove": "config.json"}, "InvalidModel", "no config.json"),
    "cut weights": ({"cut": "model.safetensors"}, "InvalidModel", "cut short"),
}


@pytest.mark.parametrize(("case", "reason", "words"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_fail_before_a_gpu_is_asked_for(tmp_path, model, case, reason, words):
    copy = shutil.copytree(model, tmp_path / "model")
    config = json.loads((copy / "config.json").read_text()) | case.get("config", {})
    (copy / "config.json").write_text(json.dumps(config))
    if "index" in case:
        (copy / "model.safetensors.index.json").write_text(json.dumps(case["index"]))
    for path in copy.glob(case.get("remove", "nothing")):
        path.unlink()
    for path in copy.glob(case.get("cut", "nothing")):
        path.write_bytes(path.read_bytes()[:-100])
    data = write_jsonl(tmp_path / "rows.jsonl", case.get("rows", alpaca_rows()))
    stages = Stages(
        tmp_path, copy, data, **{key: case[key] for key in ("task", "data", "lora", "job_spec") if key in case}
    )
    with pytest.raises(InputError, match=words) as raised:
        stages.run("prepare")
    assert raised.value.reason == reason


def test_a_plan_that_exceeds_the_free_space_fails_unless_the_work_is_done(tmp_path, model, alpaca, monkeypatch):
    done = Stages(tmp_path, model, alpaca, data={"holdoutRows": 0})
    done.finish()
    monkeypatch.setattr(checks, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"at its peak, and the disk of .* has 0.0 MiB free"):
        Stages(tmp_path, model, alpaca).run("prepare")
    assert done.run("prepare", fingerprint=None).next == "done"


def test_shares_blend_sources_and_change_the_fingerprint(tmp_path, model, alpaca, xlam):
    def prepared(share):
        datasets = [{"source": str(xlam)}, {"source": str(alpaca), "share": share}]
        stages = Stages(tmp_path, model, xlam, datasets=datasets, data={"holdoutRows": 0})
        return stages.run("prepare"), TokenizedData(Path(stages.workspace.load_prepared().tokens_path))

    report, tokens = prepared(0.2)
    assert (report.data.rows, report.data.train_rows) == (80, 50)
    assert sum(not tokens.row(row).question.tools for row in tokens.train_rows) == 10
    assert prepared(None)[0].fingerprint != report.fingerprint


def test_a_tokenizer_and_a_template_can_be_borrowed(tmp_path, model, alpaca):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "chat_*"))
    (tmp_path / "own.jinja").write_text(chat_template("phi3"), encoding="utf-8-sig")
    spec = {"source": str(bare), "tokenizer": str(model), "chatTemplate": str(tmp_path / "own.jinja")}
    stages = Stages(tmp_path, spec, alpaca, training={"maxSteps": 1})
    tokenizer = AutoTokenizer.from_pretrained(stages.train())
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False).startswith("<|user|>")
    assert fingerprint_of(tmp_path, model, alpaca, training={"maxSteps": 1}) != stages.fingerprint


def test_a_higher_max_skipped_lets_the_run_go_on(tmp_path, model):
    rows = write_jsonl(tmp_path / "rows.jsonl", [*alpaca_rows(9), UNANSWERED])
    assert Stages(tmp_path, model, rows, data={"maxSkipped": 0.2}).run("prepare").data.skipped_rows == 1
