"""task: predict, against Transformers' own greedy generation."""

import json
import re
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from pyarrow import parquet
from transformers import AutoModelForCausalLM, AutoTokenizer

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.data import prompt_store
from slurmtune_trainer.engine import generation
from slurmtune_trainer.engine.cache_size import CacheBudget
from slurmtune_trainer.engine.generation import Completion
from slurmtune_trainer.runtime import predictions
from slurmtune_trainer.stages import predict_model
from support.commands import slurmtune
from support.objects import run_manifest
from support.predictions import (
    LIMIT,
    after_answers,
    is_told_to_stop_on_rank_1,
    lines,
    needs_two_gpus_for_a_copy,
    prediction,
)
from support.stages import Stages, terminate
from support.tiny import CITIES, alpaca_rows, make_model, write_jsonl, xlam_rows

ROWS = [{"id": number, "prompt": f"{number}: {row['input']}"} for number, row in enumerate(alpaca_rows(150))]
_ENDING = re.compile(r"(\s|<\|(im_start|im_end|endoftext|eot_id)\|>|<end_of_turn>)*\Z")


def user(text):
    return {"role": "user", "content": text}


def greedy(folder, conversations, kind=AutoModelForCausalLM):
    """One row at a time, with no code of ours."""
    model, tokenizer = kind.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    answers = []
    for asked in conversations:
        is_text = isinstance(asked, str)
        text = asked if is_text else tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(text, add_special_tokens=is_text, return_tensors="pt").input_ids
        new = model.generate(input_ids=ids, max_new_tokens=LIMIT, do_sample=False)[0, ids.shape[1] :]
        answers.append(_ENDING.sub("", tokenizer.decode(new)).strip())
    return answers


def predicted(stages):
    return [line["prediction"] for line in lines(stages)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    stages = prediction(tmp_path_factory.mktemp("unbroken"), model, ROWS)
    stages.report = stages.finish()
    return stages


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (prompt_store, predictions):
        monkeypatch.setattr(module, "BLOCK_ROWS", 40)


def test_each_row_gets_its_own_answer_in_its_own_place(unbroken, model):
    found, report = lines(unbroken), unbroken.report
    assert [{**row, "prediction": line["prediction"]} for row, line in zip(ROWS, found, strict=True)] == found
    assert predicted(unbroken)[::13] == greedy(model, [[user(row["prompt"])] for row in ROWS[::13]])
    assert len(set(predicted(unbroken))) > 50, "rows that changed places would not show"
    assert (report.files, report.progress.step, report.plan.steps) == (["predictions.jsonl"], 150, 150)
    capped = [line for line in lines(unbroken, "details.jsonl") if line.get("capped")]
    assert report.warnings[0].startswith(f"{len(capped)} answers were cut off")
    assert not unbroken.workspace.scratch.exists()
    assert unbroken.run("prepare").next == "done"


def test_a_row_is_asked_without_its_last_answer(tmp_path, model):
    earlier = [user("Oslo?"), {"role": "assistant", "content": "Cold."}, user("Lima?")]
    rows = [
        {"messages": earlier},
        {"messages": [*earlier, {"role": "assistant", "content": "Mild."}]},
        {"prompt": "Perth?", "completion": "Hot."},
        {"prompt": "Perth?", "chosen": "Hot.", "rejected": "No."},
        {"text": "Perth?"},
    ]
    texts = {"source": str(write_jsonl(tmp_path / "texts.jsonl", rows[-1:])), "format": "text"}
    stages = prediction(tmp_path, model, rows, datasets=[{"source": str(tmp_path / "rows.jsonl")}, texts])
    stages.finish()
    assert predicted(stages) == greedy(model, [earlier] * 2 + [[user("Perth?")]] * 3 + ["Perth?"])


def test_a_row_that_cannot_be_asked_keeps_its_place_unless_there_are_too_many(tmp_path, model):
    rows = [{"prompt": "Oslo " * 300}, {"prompt": "Lima"}, {"prompt": ""}, {"prompt": "Perth"}]
    with pytest.raises(InputError, match=r"line 1: its prompt is longer than data.maxLength.* 2 of 4 rows"):
        prediction(tmp_path, model, rows, data={"maxLength": 200}).run("prepare")
    stages = prediction(tmp_path, model, rows, data={"maxLength": 200, "maxSkipped": 0.5})
    report = stages.finish()
    lima, perth = greedy(model, [[user("Lima")], [user("Perth")]])
    assert predicted(stages) == [None, lima, None, perth]
    causes = {line["line"]: line["skipped"] for line in lines(stages, "details.jsonl") if "skipped" in line}
    assert causes == {1: "its prompt is longer than data.maxLength, 200 tokens", 3: "its prompt is empty"}
    assert report.data.skipped_rows == 2 and any("2 rows cannot be asked" in one for one in report.warnings)


def test_a_round_may_have_no_row_to_ask(tmp_path, model):
    stages = prediction(tmp_path, model, [{"prompt": ""}] * 64 + [{"prompt": "Lima"}], data={"maxSkipped": 1})
    stages.finish()
    assert predicted(stages) == [None] * 64 + greedy(model, [[user("Lima")]])


def test_a_model_with_a_table_of_positions_is_never_asked_beyond_it(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 24}
    model = make_model(tmp_path / "model", model_type="gpt2", template=None, **sizes)
    rows = [{"text": " Oslo" * count} for count in (24, 23, 2)]
    dataset = {"source": str(tmp_path / "rows.jsonl"), "format": "text"}
    stages = prediction(tmp_path, model, rows, datasets=[dataset], data={"maxSkipped": 0.5})
    stages.finish()
    assert [answer is None for answer in predicted(stages)] == [True, False, False]
    assert predicted(stages)[2:] == greedy(model, [rows[2]["text"]])


def test_fields_come_out_as_strict_json_and_none_is_overwritten(tmp_path, model):
    row = {
        "prompt": "Oslo",
        "on": date(2024, 2, 29),
        "score": float("nan"),
        "cost": Decimal("1.10"),
        "raw": b"\xff\xfe",
    }
    row |= {"note": "a\u2028b", "prediction": "second", "previous_prediction": "first"}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    stages = prediction(tmp_path, model, tmp_path / "rows.parquet")
    assert any("previous_prediction" in warning for warning in stages.finish().warnings)
    expected = {"prompt": "Oslo", "on": "2024-02-29", "score": None, "cost": "1.10", "raw": "//4=", "note": "a\u2028b"}
    expected |= {"previous_prediction": "second", "previous_previous_prediction": "first"}
    assert lines(stages) == [expected | {"prediction": greedy(model, [[user("Oslo")]])[0]}]


def test_calls_and_thinking_go_to_the_details(tmp_path, model, monkeypatch):
    """A random model says neither, so its tokens are scripted."""
    call = {"name": "forecast", "arguments": {"city": "Oslo"}}
    written = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    said = [f"{written}<|im_end|>", "<think>\nIt is north.\n</think>\n\nCold.<|im_end|>", "<think>\nIt is"]
    encode = AutoTokenizer.from_pretrained(model).encode
    scripted = [Completion([], encode(text), not text.endswith("<|im_end|>")) for text in said]
    monkeypatch.setattr(predict_model, "completions", lambda *_: enumerate(scripted))
    (stages := prediction(tmp_path, model, xlam_rows(3))).finish()
    assert predicted(stages) == [written, "Cold.", ""]
    assert lines(stages, "details.jsonl") == [
        {"line": 1, "toolCalls": [call]},
        {"line": 2, "thinking": "It is north."},
        {"line": 3, "thinking": "It is", "capped": True},
    ]


def test_the_fingerprint_covers_the_limit_and_every_column_but_no_path(tmp_path, model):
    def of(name, rows=ROWS[:2], **options):
        job_spec = {"cache": str(tmp_path / "cache")}
        return prediction(tmp_path / name, model, rows, job_spec=job_spec, **options).run("prepare").fingerprint

    first = of("first", limit=None)
    assert first == of("elsewhere", limit=1024, data={"maxSkipped": 1}, training={"seed": 1})
    others = [of("a", limit=7), of("b", [ROWS[0], ROWS[1] | {"id": 9}], limit=None), of("c", ROWS[1::-1], limit=None)]
    assert len({first, *others}) == 4


def test_a_pinned_run_follows_a_new_limit_and_refuses_new_rows(tmp_path, model):
    stages = prediction(tmp_path, model, ROWS[:2])
    first = stages.finish().fingerprint
    report = stages.run("prepare", evaluation={"maxNewTokens": 2})
    assert (report.next, report.fingerprint == first) == ("train", False)
    write_jsonl(tmp_path / "rows.jsonl", ROWS[:3])
    shutil.rmtree(tmp_path / "cache/prompts")
    with pytest.raises(StageError) as ended:
        stages.run("train")
    assert ended.value.code == Exit.FILES_MISSING
    with pytest.raises(InputError, match="have changed"):
        stages.run("prepare", evaluation={"maxNewTokens": 2})


@pytest.mark.usefixtures("small_blocks")
def test_stops_kills_and_lost_files_change_nothing_and_repeat_only_what_was_lost(
    tmp_path, model, unbroken, monkeypatch
):
    # So that answers end at different times.
    monkeypatch.setattr(generation, "cache_budget", lambda _: CacheBudget(1000, token_bytes=1, sample_bytes=0))
    stages = prediction(tmp_path, model, ROWS)
    stages.run("prepare")

    def attempt(count=0, action=None, **options):
        """The rows that it answered, and how it ended."""
        with monkeypatch.context() as patched:
            rows = after_answers(count, action, patched.setattr)
            try:
                stages.run("train", **options)
            except (StageError, KeyboardInterrupt) as error:
                return set(rows), getattr(error, "code", "killed")
        return set(rows), Exit.DONE

    def kill():
        raise KeyboardInterrupt

    assert attempt(deadline=0) == (set(), Exit.BUDGET_SPENT)
    stopped, code = attempt(3, terminate)
    assert code == Exit.STOPPED and 3 <= len(stopped) < 64, "it must not wait for the round to end"
    killed, code = attempt(70, kill)
    assert code == "killed" and not killed & stopped
    saved = stopped | set(sorted(killed)[:64])

    block = stages.workspace.scratch / "answers-0.json"
    block.write_bytes(block.read_bytes()[:-9])
    with monkeypatch.context() as patched:
        patched.setattr(predictions, "_details", lambda _: kill())
        assert attempt() == (set(range(150)) - saved | set(range(40)), "killed")
    assert stages.run("prepare").next == "train"
    assert attempt() == (set(), Exit.DONE)
    assert lines(stages) == lines(unbroken)

    (result := stages.workspace.results / "predictions.jsonl").write_bytes(result.read_bytes()[:-1])
    assert stages.run("prepare").next == "train"


def test_answers_that_vanish_under_a_job_are_never_published(tmp_path, model, monkeypatch):
    stages = prediction(tmp_path, model, ROWS[:70])
    stages.run("prepare")
    after_answers(70, lambda: shutil.rmtree(stages.workspace.scratch), monkeypatch.setattr)
    with pytest.raises(StageError, match="have gone"):
        stages.run("train")
    assert not list(stages.workspace.results.glob("*predictions*"))


def test_a_job_that_has_been_replaced_saves_nothing(tmp_path, model, monkeypatch):
    stages = prediction(tmp_path, model, ROWS[:2])
    stages.run("prepare")
    after_answers(1, lambda: stages.new_job("train"), monkeypatch.setattr)
    with pytest.raises(StageError, match="has taken over"):
        stages.run("train")
    assert not list(stages.workspace.scratch.iterdir())


@pytest.mark.slow
def test_a_run_goes_on_with_another_number_of_gpus(tmp_path, model, unbroken):
    stages = prediction(tmp_path, model, ROWS)
    stages.run("prepare")
    (ending,) = set(stages.train_on_ranks(2, before=is_told_to_stop_on_rank_1))
    assert 5 <= int(ending.removeprefix("Stopped at row ").removesuffix(".")) <= 128
    assert stages.train_on_ranks(3, before=needs_two_gpus_for_a_copy) == ["done"] * 3
    assert lines(stages) == lines(unbroken)


def test_a_child_asks_as_its_parent_was_taught(tmp_path, model):
    table = write_jsonl(tmp_path / "table.jsonl", [{"city": city, "size": str(len(city))} for city in CITIES])
    template = {"system": "Count letters.", "prompt": "City: {city}", "completion": "{size}"}
    datasets, training = [{"source": str(table), "template": template}], {"maxSteps": 2, "learningRate": 0.03}
    parent = Stages(tmp_path / "parent", model, table, datasets=datasets, data={"holdoutRows": 0}, training=training)
    adapter, rows = parent.train(), [{"city": "Lima"}, {"city": "Bern"}]
    child = prediction(tmp_path / "child", {"fromRun": "parent"}, rows, job_spec={"parent": str(adapter.parent)})
    assert any("template and columns of parent" in warning for warning in child.finish().warnings)
    asked = [[{"role": "system", "content": "Count letters."}, user(f"City: {row['city']}")] for row in rows]
    assert predicted(child) == greedy(adapter, asked, AutoPeftModelForCausalLM) != greedy(model, asked)


def test_plan_and_run_take_it(tmp_path, model, unbroken):
    write_jsonl(tmp_path / "rows.jsonl", ROWS[:3])
    spec = {"model": {"source": str(model)}, "datasets": [{"source": "rows.jsonl"}], "resources": {"gpus": 0}}
    (file := tmp_path / "run.yaml").write_text(
        json.dumps(run_manifest(task="predict", evaluation={"maxNewTokens": LIMIT}, **spec))
    )
    planned = slurmtune("plan", file, "--show=1", "-o", "json").json
    assert planned["plan"]["steps"] == 3
    assert planned["rows"][0].endswith(f"{ROWS[0]['prompt']}<|im_end|>\n<|im_start|>assistant\n")
    done = slurmtune("run", file, "--root", tmp_path / "runs", "-o", "json")
    assert (done.json["message"], "Step 3 of 3" in done.err) == ("Answered 3 of 3 rows.", True)
    assert done.err.count("answers were cut off") == 1
    with Path(done.json["predictionsPath"]).open(encoding="utf-8") as written:
        assert list(map(json.loads, written)) == lines(unbroken)[:3]
