"""Pretraining, scoring alone, and runs that continue from others."""

import json
import logging
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.data.store import TokenizedData
from support.stages import Stages, terminate
from support.tiny import assert_same_weights, logits_of, make_model, text_rows, weights_of, write_jsonl

pytestmark = pytest.mark.slow
QUICK = {"evaluation": {"prompts": 0}}
BLOCKS = {"task": "pretrain", "data": {"maxLength": 16}}


def tokenized(stages):
    return TokenizedData(Path(stages.workspace.load_prepared().tokens_path))


def test_pretraining_packs_every_token_into_full_blocks(tmp_path, model, texts):
    stages = Stages(tmp_path, model, texts, training={"maxSteps": None}, **BLOCKS)
    count = stages.run("prepare").data.rows
    blocks = [tokenized(stages).row(row).sequences[0].tokens for row in range(count)]
    assert {len(block) for block in blocks[:-1]} == {16}
    text = AutoTokenizer.from_pretrained(model).decode([token for block in blocks for token in block])
    assert text.removesuffix("<|im_end|>") == "<|im_end|>".join(row["text"] for row in text_rows())


def test_pretraining_reads_only_what_its_steps_need_and_no_block_twice(tmp_path, model, texts):
    (tmp_path / "shards").mkdir()
    shutil.copy(texts, tmp_path / "shards/0.jsonl")
    (tmp_path / "shards/1.jsonl").write_text("never read")
    stages = Stages(tmp_path, model, tmp_path / "shards", training={"maxSteps": 5}, **BLOCKS)
    first = stages.run("prepare")
    assert (first.data.train_rows, first.data.tokens) == (20, 20 * 16)

    (tmp_path / "shards/1.jsonl").write_text("still never read")
    assert stages.run("prepare", fingerprint=None).fingerprint == first.fingerprint
    write_jsonl(tmp_path / "shards/0.jsonl", text_rows()[::-1])
    assert stages.run("prepare", fingerprint=None).fingerprint != first.fingerprint


def test_pretraining_from_scratch_needs_no_weights_and_stages_its_tokens(tmp_path, texts, caplog):
    shape = make_model(tmp_path / "shape", initializer_range=0.02, tie_word_embeddings=True)
    (shape / "model.safetensors").unlink()
    spec, job_spec = {"source": str(shape), "fromScratch": True}, {"node_local": str(tmp_path / "ssd")}
    stages = Stages(tmp_path, spec, texts, job_spec, training={"maxSteps": 20}, **BLOCKS)
    with caplog.at_level(logging.INFO):
        report = stages.finish()
    assert ("Staged the tokens" in caplog.text, list((tmp_path / "ssd").iterdir())) == (True, [])
    start = weights_of(stages.workspace.load_prepared().start.model)
    assert start["model.embed_tokens.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    assert (start["model.norm.weight"] == 1).all()
    assert stages.losses[0] == pytest.approx(math.log(len(start["model.embed_tokens.weight"])), rel=0.03)
    assert report.scores.tuned.loss < report.scores.base.loss - 0.5
    assert report.progress.holdout_loss == pytest.approx(report.scores.tuned.loss, abs=1e-3)
    assert logits_of(stages.workspace.model).isfinite().all()

    unusable = {"node_local": str(texts / "folder")}
    again = Stages(tmp_path / "again", spec, texts, unusable, training={"maxSteps": 20}, **BLOCKS)
    assert_same_weights(again.train(), stages.result, exactly=True)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, model, alpaca):
    stages = Stages(tmp_path_factory.mktemp("parent"), model, alpaca, QUICK, lora={"rank": 4})
    stages.finish()
    return stages


def child_of(parent, root, rows, model=None, **recipe):
    job_spec = QUICK | {"parent": str(parent.workspace.results)}
    return Stages(root, {"fromRun": "parent"} | (model or {}), rows, job_spec, **recipe)


def test_evaluate_scores_an_adapter_on_all_rows_and_trains_nothing(tmp_path, model, alpaca, parent):
    spec = {"source": str(model), "adapter": str(parent.result)}
    stages = Stages(tmp_path, spec, alpaca, QUICK, task="evaluate")
    assert (planned := stages.run("prepare")).next == "evaluate"
    report = stages.run("evaluate")
    assert (report.scores.rows, report.data.train_rows, planned.plan.steps, report.files) == (40, 0, 0, ["report.html"])
    assert report.scores.tuned.loss < report.scores.base.loss

    alone = Stages(tmp_path, model, alpaca, QUICK, task="evaluate").finish().scores
    assert alone.base == alone.tuned == report.scores.base


def test_evaluate_takes_text_of_any_length(tmp_path, model, texts):
    report = Stages(tmp_path, model, texts, task="evaluate", data={"maxLength": 8}).finish()
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert report.data.supervised_tokens == sum(len(tokenizer.encode(row["text"])) for row in text_rows())
    assert (report.scores.rows, report.scores.prompts, report.scores.base.chat_loss) == (40, 0, None)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_dpo_continues_from_its_parent_which_is_its_reference_and_base(tmp_path, pairs, parent, method):
    recipe = {"task": "dpo", "method": method, "training": {"learningRate": 1e-3}}
    child = child_of(parent, tmp_path / "child", pairs, **recipe)
    scores = child.finish().scores
    assert child.losses[0] == pytest.approx(math.log(2), abs=1e-4)
    assert child.losses[-1] < 0.6
    assert scores.tuned.preference_accuracy >= scores.base.preference_accuracy
    held = write_jsonl(tmp_path / "held.jsonl", rows_held_out(child, pairs))
    of_parent = child_of(parent, tmp_path / "scored", held, task="evaluate").finish().scores.tuned
    assert scores.base.loss == pytest.approx(of_parent.loss, abs=2e-4)
    if method == "lora":
        assert json.loads((child.result / "adapter_config.json").read_text())["r"] == 4
    assert logits_of(child.result).isfinite().all()

    broken = child_of(parent, tmp_path / "broken", pairs, **recipe)
    with pytest.raises(StageError):
        broken.train(at_step={3: terminate})
    torch.testing.assert_close(weights_of(broken.train()), weights_of(child.result), rtol=0, atol=0)


def rows_held_out(stages, file):
    rows = file.read_text().splitlines()
    return [json.loads(rows[row]) for row in tokenized(stages).contents.holdout]


def test_a_child_keeps_its_parents_tool_syntax(tmp_path, model, xlam):
    first = Stages(
        tmp_path / "first", model, xlam, data={"toolFormat": "json"}, training={"maxSteps": 1}, method="full"
    )
    first.train()
    child = child_of(first, tmp_path / "child", xlam, training={"maxSteps": 1})
    config = json.loads((child.train() / "adapter_config.json").read_text())
    assert tokenized(child).row(0) == tokenized(first).row(0)
    assert (tokenized(child).contents.call_syntax, config["base_model_name_or_path"]) == ("json", str(first.result))


def test_a_start_that_does_not_fit_is_refused(tmp_path, alpaca, parent):
    other = make_model(tmp_path / "other", intermediate_size=48)
    with pytest.raises(InputError, match="trained on a model of another shape"):
        Stages(tmp_path, {"source": str(other), "adapter": str(parent.result)}, alpaca).run("prepare")
    with pytest.raises(InputError, match=r"Name it as model\.adapter"):
        Stages(tmp_path, parent.result, alpaca).run("prepare")
    with pytest.raises(InputError, match=r"Leave model\.source out"):
        child_of(parent, tmp_path, alpaca, {"source": str(other)}).run("prepare")
    with pytest.raises(InputError, match="same storage"):
        child_of(parent, tmp_path, alpaca).run("prepare", parent="/elsewhere")


@pytest.mark.parametrize(("shares", "second"), [((None, 0.75), 30), ((0.3, 0.1), 10), ((None, None), 20)])
def test_pretraining_reads_each_source_up_to_its_share(tmp_path, model, texts, shares, second):
    other = write_jsonl(
        tmp_path / "other.jsonl", [{"text": f"Lima {number}"} for number in range(900)] + [{"text": " ", "id": 1}]
    )
    datasets = [{"source": str(path), "share": share} for path, share in zip((texts, other), shares, strict=True)]
    stages = Stages(
        tmp_path,
        model,
        texts,
        datasets=datasets,
        training={"maxSteps": 10},
        task="pretrain",
        data={"maxLength": 16, "holdoutRows": 0},
    )
    stages.run("prepare")
    tokens, tokenizer = tokenized(stages), AutoTokenizer.from_pretrained(model)
    blocks = [tokenizer.decode(tokens.row(row).sequences[0].tokens) for row in tokens.train_rows]
    assert len(set(tokens.train_rows)) == len(blocks) == pytest.approx(40, abs=1)
    assert sum(bool(re.search(r"Lima \d+<", block)) for block in blocks) == pytest.approx(second, abs=1)


def test_skipped_documents_count_against_documents_not_blocks(tmp_path, model):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"text": "Lima" * bool(number % 50), "id": 1} for number in range(200)]
    )
    data = Stages(tmp_path, model, rows, task="pretrain", data={"maxLength": 128}).run("prepare").data
    assert data.skipped_rows == 4 > 0.05 * data.rows


def test_a_child_refuses_a_base_that_has_changed_under_its_parent(tmp_path, alpaca):
    first = Stages(tmp_path / "first", make_model(tmp_path / "base"), alpaca, training={"maxSteps": 1})
    first.train()
    (tmp_path / "base/model.safetensors").touch()
    assert child_of(first, tmp_path, alpaca).run("prepare").next == "train"
    make_model(tmp_path / "base", seed=1)
    with pytest.raises(InputError, match="has changed since parent was trained"):
        child_of(first, tmp_path, alpaca).run("prepare")
