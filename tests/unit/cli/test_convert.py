import argparse
import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_cli import convert
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.formats.openai_rows import to_openai
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.sources import dataset


def run(*words):
    parser = argparse.ArgumentParser()
    convert.add_arguments(parser)
    return convert.execute(parser.parse_args(words))


@pytest.fixture
def faq(tmp_path, monkeypatch):
    (tmp_path / "faq.csv").write_text("Q,A\nHi,Yo\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("source", ["faq.csv", "*.csv", "."])
def test_a_relative_source_is_converted(faq, capsys, source):
    assert run(source, "--column", "prompt=Q", "--column", "completion=A") == 0
    assert [turn["content"] for turn in json.loads(capsys.readouterr().out)["messages"]] == ["Hi", "Yo"]


@pytest.mark.parametrize(
    ("command", "words"),
    [("gone.csv", "does not exist"), ("faq.csv --split [", "split: must be"), ("faq.csv --revision a", "Hub id")],
)
def test_wrong_input_is_named(faq, command, words):
    with pytest.raises(InputError, match=words):
        run(*command.split())


def test_a_template_and_ignore_have_flags_and_what_is_left_out_is_a_warning(tmp_path, capsys, monkeypatch):
    warnings = []
    monkeypatch.setattr(dataset.log, "warning", lambda text, *values: warnings.append(text % values))
    (tmp_path / "d.csv").write_text("id,en,fr,by\n1,cat,chat,me\n")
    flags = ["--template", r"prompt=In French:\n{en}\\n", "--template", "completion={fr}", "--ignore", "by"]
    assert run(str(tmp_path / "d.csv"), *flags) == 0
    messages = json.loads(capsys.readouterr().out)["messages"]
    assert [turn["content"] for turn in messages] == ["In French:\ncat\\n", "chat"]
    assert warnings == ["d.csv: fields left out: id."]


def test_a_closed_pipe_is_no_error(faq, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert run("faq.csv", "--column", "text=Q") == 0


TEXT = st.text(max_size=6)
VALUES = st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT | st.lists(TEXT)
CALLS = st.lists(
    st.fixed_dictionaries({"name": TEXT, "arguments": st.dictionaries(TEXT, VALUES, max_size=2)}), max_size=2
)
ANSWER = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXT},
    optional={"tool_calls": CALLS, "thinking": TEXT, "weight": st.just(0)},
)
OTHER = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "tool"]), "content": TEXT})
MESSAGES = st.lists(ANSWER | OTHER, min_size=1, max_size=5)
TOOLS = st.just([{"name": "f", "parameters": {"a": {"type": "int"}}}]) | st.none()
ROWS = (
    st.fixed_dictionaries({"messages": MESSAGES, "tools": TOOLS})
    | st.fixed_dictionaries({"prompt": MESSAGES, "chosen": ANSWER, "rejected": ANSWER, "tools": TOOLS})
    | st.fixed_dictionaries({"text": TEXT})
)


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(child) for key, child in value.items() if key not in ("id", "tool_call_id")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


@settings(max_examples=80)
@given(ROWS)
def test_what_is_written_reads_back_the_same(row):
    example = to_example(row)
    written = to_openai(example)
    again = to_example(json.loads(json.dumps(written)))
    assert without_ids(vars(again)) == without_ids(vars(example))
    assert to_openai(again) == written


def test_results_get_the_ids_of_their_calls():
    calling = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}, {"name": "g"}]}
    results = [{"role": "tool", "name": name, "content": "R"} for name in "gf"]
    first, *rest = to_openai(to_example({"messages": [calling, *results]}))["messages"]
    assert first["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'
    assert [result["tool_call_id"] for result in rest] == [call["id"] for call in reversed(first["tool_calls"])]


def test_prompts_without_answers_keep_the_columns_that_a_reward_may_read(tmp_path, capsys):
    (source := tmp_path / "prompts.csv").write_text("question,ground_truth\nWhy?,So.\n")
    with pytest.raises(InputError, match="fit no format"):
        run(str(source))
    assert "--optional-answers" in capsys.readouterr().err
    assert run(str(source), "--optional-answers") == 0
    asked = {"role": "user", "content": "Why?"}
    assert json.loads(capsys.readouterr().out) == {"messages": [asked], "ground_truth": "So."}
