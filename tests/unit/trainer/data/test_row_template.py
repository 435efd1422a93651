import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.formats.row_reader import RowReader
from support.rows import read, write_csv
from support.tiny import write_jsonl

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TEMPLATED = {
    "several columns": (
        {"Mail subject": "S", "body": "{team}", "team": 7},
        {"system": "Route it.", "prompt": "{Mail subject}: {BODY}", "completion": "{team}"},
        ["Route it.", "S: {team}", "7"],
    ),
    "other braces": (
        {"a": "x", "b": "y"},
        {"prompt": '{} {0} {"k": 1} {{a}} {', "completion": "{b}"},
        ['{} {0} {"k": 1} {x} {', "y"],
    ),
    "the row's own answer": (
        {"instruction": "I", "input": "N", "output": "O"},
        {"prompt": "{input}? {instruction}"},
        ["N? I", "O"],
    ),
    "the row's own prompt": ({"text": "T", "label": 0}, {"completion": "Class {label}"}, ["T", "Class 0"]),
    "a system prompt for messages": (
        {"messages": [USER, ANSWER], "tone": "kind"},
        {"system": "Be {tone}."},
        ["Be kind.", "Q", "A"],
    ),
    "a context placed once": (
        {"question": "Q", "context": "C", "answer": "A"},
        {"system": "{context}"},
        ["C", "Q", "A"],
    ),
    "parts of a column": (
        {"q": {"en": "Q"}, "all": ["A", "B"]},
        {"prompt": "{q.en}", "completion": "{all[1]}"},
        ["Q", "B"],
    ),
    "text that looks like messages": (
        {"log": json.dumps([USER]), "answer": "A"},
        {"prompt": "{log}"},
        [json.dumps([USER]), "A"],
    ),
    "a column named image": ({"image": "nginx", "answer": "A"}, {"prompt": "Run {image}"}, ["Run nginx", "A"]),
}


@pytest.mark.parametrize(("row", "template", "texts"), TEMPLATED.values(), ids=TEMPLATED)
def test_a_template_makes_a_conversation(tmp_path, row, template, texts):
    found = read(write_jsonl(tmp_path / "d.jsonl", [row]), template=template)
    assert (found.texts, found.warnings) == ([texts], [])


@settings(max_examples=60, derandomize=True)
@given(st.text(min_size=1), st.none() | st.booleans() | st.integers() | st.lists(st.text(max_size=3), max_size=2))
def test_a_json_answer_is_valid_whatever_its_cells_hold(text, value):
    template = {"prompt": "Go.", "completion": '{"note": "<{text}>", "inner": {"value": {value}}}'}
    example = RowReader(Dataset(source="/d", template=template), list).read({"text": text, "value": value}).example
    assert json.loads(example.messages[1]["content"]) == {"note": f"<{text}>", "inner": {"value": value}}


def test_cells_of_a_csv_file_get_their_json_types(tmp_path):
    row = {"q": 'Say "hi"', "n": 2, "ok": True, "zip": "007", "tags": ["a"], "none": ""}
    answer = '{"q": {q}, "n": {n}, "ok": {ok}, "zip": {zip}, "tags": {tags}, "none": {none}}'
    found = read(
        write_csv(tmp_path / "d.csv", [row]), template={"prompt": '"{q}"', "completion": f"```json\n{answer}\n```"}
    )
    assert found.texts == [['"Say "hi""', f"```json\n{json.dumps(row | {'none': None})}\n```"]]
    assert found.format == "template"


def test_a_column_that_a_row_lacks_is_empty_and_a_row_with_no_answer_is_skipped(tmp_path):
    rows = [{"q": "Q", "a": "A", "id": 1}, {"q": "Q", "hint": "H", "a": "A"}, {"q": "Q", "a": None}]
    found = read(write_jsonl(tmp_path / "d.jsonl", rows), template={"prompt": "{q}{hint}", "completion": "It is {a}"})
    assert found.texts == [["Q", "It is A"], ["QH", "It is A"]]
    assert found.skipped == [(3, "the columns of template.completion are empty")]
    assert found.warnings == ["d.jsonl: fields left out: id."]


def test_a_name_that_is_no_column_stays_with_a_warning(tmp_path):
    found = read(write_jsonl(tmp_path / "d.jsonl", [{"q": "Q", "answer": "A"}]), template={"prompt": "{q} \\boxed{x}"})
    assert found.texts == [["Q \\boxed{x}", "A"]]
    assert found.warnings == ["d.jsonl: template.prompt has {x}, which is no column and stays as it is."]


def test_a_template_gives_a_pair_its_prompt(tmp_path):
    rows = [
        {"q": "Q", "chosen": "A", "rejected": "B"},
        {"q": "Q", "chosen": [USER, ANSWER], "rejected": [USER, ANSWER]},
    ]
    found = read(write_jsonl(tmp_path / "d.jsonl", rows), "pairs", template={"system": "S", "prompt": "{q}?"})
    assert [[message["content"] for message in pair.prompt] for pair in found.examples] == [["S", "Q?"]] * 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"template": {"prompt": "{body} {subjet}"}}, "Write {subject}"),
        ({"template": {"prompt": "{title}"}}, "Name one of subject, body, answer"),
        ({"template": {"prompt": "{body}"}, "columns": {"prompt": "subject"}}, "Keep one"),
    ],
)
def test_a_wrong_template_is_refused(tmp_path, fields, words):
    with pytest.raises(InputError, match=words):
        read(write_jsonl(tmp_path / "d.jsonl", [{"subject": "S", "body": "B", "answer": "A"}]), **fields)
