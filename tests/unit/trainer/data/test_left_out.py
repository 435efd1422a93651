"""Every field is used or named, and a refusal's advice leads to the right rows."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Document, MalformedRowError, Pair
from slurmtune_trainer.data.formats.row_reader import RowReader
from support.rows import advice_for, read, write_csv
from support.tiny import write_jsonl

USER, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
QA = {"question": "Why?", "answer": "Because."}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "d.jsonl", rows)


FOLLOWED = {
    "a label": ({"id": 1, "text": "T", "label": "spam"}, ["T", "spam"]),
    "a label that is a number": ({"text": "T", "label": 0}, ["T", "0"]),
    "a label that is false": ({"text": "T", "label": False}, ["T", "false"]),
    "a label in words too": ({"text": "T", "label": 0, "label_text": "sad"}, ["T", "sad"]),
    "a label of any name": ({"Text": "T", "url": "U", "Who's it for?": "sales"}, ["T", "sales"]),
    "a label that YAML takes for true": ({"text": "T", "y": "a"}, ["T", "a"]),
    "a text and its answer": ({"text": "T", "response": "R"}, ["T", "R"]),
    "a text and its entities": ({"text": "T", "entities": [{"text": "T", "at": 0}]}, ["T", '[{"text": "T", "at": 0}]']),
    "options by letter": ({"question": "Q", "A": "1", "B": "2", "C": "", "answer": "B"}, ["Q\n\nA. 1\nB. 2\nC. ", "B"]),
    "MMLU": (
        {"question": "Q", "subject": "S", "choices": ["x", "y"], "answer": 1},
        ['Q\n\nchoices: ["x", "y"]', "1"],
    ),
    "ARC": (
        {"id": "1", "question": "Q", "choices": {"text": ["x"], "label": ["A"]}, "answerKey": "A"},
        ['Q\n\nchoices: {"text": ["x"], "label": ["A"]}', "A"],
    ),
    "numbered options": (
        {"prompt": "Q", "option_1": "x", "option_2": "y", "output": "x"},
        ["Q\n\noption_1: x\noption_2: y", "x"],
    ),
    "SQuAD": (
        {"id": "1", "title": "T", "context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [3]}},
        ["C\n\nQ", "A"],
    ),
    "BoolQ": ({"question": "Q", "answer": False, "passage": "P"}, ["Q\n\nP", "false"]),
    "NLI": ({"premise": "P", "hypothesis": "H", "label": 0, "idx": 4}, ["P\n\nH", "0"]),
    "a schema for SQL": ({"question": "Q", "db_schema": "S", "answer": "SELECT"}, ["Q\n\nS", "SELECT"]),
    "two questions": ({"instruction": "Solve.", "question": "Q", "output": "A"}, ["Solve.\n\nQ", "A"]),
    "an instruction about a text": ({"instruction": "Shorten.", "text": "T", "output": "A"}, ["Shorten.\n\nT", "A"]),
    "two answers": ({"prompt": "Q", "completion": "A", "response": "B"}, ["Q", "A"]),
    "two answers under other names": ({"problem": "Q", "solution": "B", "answer": "A"}, ["Q", "A"]),
    "two system prompts": (QA | {"system": "S", "system_prompt": "R"}, ["S\n\nR", "Why?", "Because."]),
    "documents beside messages": ({"messages": [USER, ANSWER], "context": "C"}, ["C", "Why?", "Because."]),
    "two formats": ({"messages": [USER, ANSWER], "prompt": "Q", "completion": "A"}, ["Why?", "Because."]),
    "OpenAI's RFT": ({"messages": [USER], "reference_answer": {"a": 1}}, ["Why?", '{"a": 1}']),
    "verl": ({"prompt": [USER], "ability": "math", "reward_model": {"ground_truth": "7"}}, ["Why?", "7"]),
    "a translation": ({"source": "Hund", "target": "dog"}, ["Hund", "dog"]),
    "WMT": ({"translation": {"de": "Hund", "en": "dog"}}, ["Hund", "dog"]),
    "a summary": ({"article": "T", "highlights": "S", "id": "1"}, ["T", "S"]),
    "FLAN": ({"inputs": "Q", "targets": "A", "task_source": "S"}, ["Q", "A"]),
    "the answer first": ({"reply": "A", "mail": "Q"}, ["Q", "A"]),
    "a good and a bad answer": ({"prompt": "Q", "bad_answer": "B", "good_answer": "A"}, ["Q", "A"]),
    "names that say nothing": ({"Nr": 1, "Frage": "Q", "Antwort": "A", "Thema": "T"}, ["Q", "A"]),
    "messages under another name": ({"id": 1, "dialog": [USER, ANSWER]}, ["Why?", "Because."]),
    "a transcript": ({"sample": "SYSTEM: S\n\nUSER: Q\n\nASSISTANT: A <|endoftext|>"}, ["S", "Q", "A"]),
    "bare turns": ({"id": "1", "data": ["Q", "A", "R", "B"]}, ["Q", "A", "R", "B"]),
    "earlier turns": (QA | {"chat_history": [["Q", "A"]]}, ["Q", "A", "Why?", "Because."]),
    "a system prompt": (QA | {"sys_prompt": "S"}, ["S", "Why?", "Because."]),
    "options and a number": ({"question": "Q", "opa": "x", "opb": "y", "cop": 1}, ["Q\n\nopa: x\nopb: y", "1"]),
    "a label of two texts": ({"query": "Q", "product": "P", "label": 2}, ["Q\n\nP", "2"]),
    "a flag": ({"messages": [USER, ANSWER | {"redacted": False}]}, ["Why?", "Because."]),
}


@pytest.mark.parametrize(("row", "texts"), FOLLOWED.values(), ids=FOLLOWED)
def test_following_a_refusal_gives_the_right_rows(file, row, texts):
    path = file(row, row | {"label": 1} if row.get("label") == 0 else row)
    first, *others = advice_for(path)
    assert read(path, **first).texts[0] == texts
    assert all(len(read(path, **other).examples) == 2 for other in others)


def test_thinking_under_another_name_is_asked_for(file):
    path = file({"Question": "Q", "Complex_CoT": "Hm.", "Response": "A"})
    assert read(path, **advice_for(path)[0]).examples[0].messages[1]["reasoning_content"] == "Hm."


def test_tools_under_another_name_are_asked_for(file):
    path = file({"messages": [USER, ANSWER], "available_tools": [{"name": "f"}]})
    assert read(path, **advice_for(path)[0]).examples[0].tools


def test_a_csv_column_with_no_name_is_not_lost(tmp_path):
    (path := tmp_path / "d.csv").write_text(",text,\n0,T,spam\n")
    assert read(path, **advice_for(path)[0]).texts == [["T", "spam"]]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "b"}, "rival answers"),
        ({"custom_id": "1", "body": {"messages": [USER, ANSWER]}}, "inside body"),
        ({"text": "T", "parent_id": None, "role": "prompter"}, "one message"),
        (QA | {"tool_calls": [{"name": "f"}]}, "would leave out tool_calls"),
    ],
)
def test_what_no_setting_can_read_is_explained(file, row, words):
    with pytest.raises(InputError, match=words):
        read(file(row))


def test_advice_keeps_the_mapping_so_far(file):
    path = file({"text": "T", "body": "B", "label": "spam"})
    assert advice_for(path, columns={"prompt": "body"}) == [{"columns": {"prompt": "body", "completion": "label"}}]


def test_dpo_asks_for_its_columns(file):
    path = file({"ask": "Why?", "worse": "No.", "better": "Because."})
    pair = Pair([USER], [ANSWER], [ANSWER | {"content": "No."}], [])
    assert read(path, "pairs", **advice_for(path, "pairs")[0]).examples == [pair]


ORDINARY = {
    "an id and a source": (QA | {"id": 7, "source": "web", "notes": None}, "id, source"),
    "Dolly": ({"instruction": "I", "context": "", "response": "R", "category": "qa"}, "category"),
    "Alpaca's rendering": ({"instruction": "Say it.", "output": "A", "text": "### Say it.\n### A"}, "text"),
    "UltraChat": ({"prompt": "Why? ", "prompt_id": "1", "messages": [USER, ANSWER]}, "prompt, prompt_id"),
    "OpenR1": (
        {"problem": "Why?", "solution": "S", "answer": "A", "messages": [USER, ANSWER]},
        "problem, solution, answer",
    ),
    "C4": ({"text": "T", "timestamp": "2019", "url": "U"}, "timestamp, url"),
    "Wikipedia": ({"id": "1", "title": "T", "text": "T"}, "id, title"),
    "a switch": (QA | {"reasoning": True}, "reasoning"),
    "a label that is the answer": ({"prompt": "Q", "completion": "False", "label": False}, None),
    "every depth": (
        {
            "tools": [{"type": "function", "function": {"name": "f", "strict": True}}],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}]},
                {"role": "assistant", "time": 3, "tool_calls": [{"index": 0, "function": {"name": "f"}}]},
            ],
        },
        "part.cache_control, call.index, message.time, tool.strict",
    ),
}


@pytest.mark.parametrize(("row", "names"), ORDINARY.values(), ids=ORDINARY)
def test_plain_extras_are_named_once_and_can_be_ignored(file, row, names):
    path = file(row, row)
    found = read(path)
    assert len(found.examples) == 2
    if names:
        assert found.warnings == [f"d.jsonl: fields left out: {names}."]
        for ignore in (names.split(", "), [name.rpartition(".")[2].upper() for name in names.split(", ")]):
            assert read(path, ignore=ignore) == found._replace(warnings=[])


@pytest.mark.parametrize(("kind", "fields"), [("blocks", {}), ("conversations", {"format": "text"})])
def test_once_the_choice_is_made_a_label_is_only_named(file, kind, fields):
    found = read(file({"text": "a", "label": 0}, {"text": "b", "label": 1}), kind, **fields)
    assert found == ([Document("a"), Document("b")], ["d.jsonl: fields left out: label."], [], "text")


@pytest.mark.parametrize(
    ("row", "columns", "texts"),
    [
        ({"text": "T", "label": "L"}, {"completion": "label"}, ["T", "L"]),
        ({"instruction": "I", "input": "N", "output": "O", "fixed": "F"}, {"completion": "fixed"}, ["I\n\nN", "F"]),
        ({"prompt": "P", "answer": "A", "fixed": ""}, {"completion": "fixed"}, ["P", ""]),
        ({"messages": [USER], "gold": "G"}, {"completion": "gold"}, ["Why?", "G"]),
    ],
)
def test_a_mapping_is_obeyed(file, row, columns, texts):
    assert read(file(row), columns=columns).texts == [texts]


@pytest.mark.parametrize(
    ("row", "columns"),
    [({"text": "T", "x": "X"}, {"system": "x"}), ({"messages": [USER, ANSWER], "x": "X"}, {"completion": "x"})],
)
def test_a_mapping_that_cannot_be_obeyed_is_refused(file, row, columns):
    with pytest.raises(InputError, match="has no place"):
        read(file(row), columns=columns)


def test_a_warning_is_short_and_plain_text_whatever_the_names(tmp_path):
    (path := tmp_path / "d.json").write_text(json.dumps([QA | {f"\x1b\ud800{number}": 1} for number in range(500)]))
    [warning] = read(path).warnings
    assert warning.isprintable()
    assert warning.endswith("39 and more.")


def test_an_ignored_field_is_left_out_even_if_a_format_knows_it(file):
    row = {"system": "S", "images": ["a.png"], "weight": 2, "messages": [USER, ANSWER | {"thinking": "T", "weight": 0}]}
    found = read(file(row), ignore=["system", "images", "thinking", "weight"])
    assert (found.examples[0].messages, found.warnings) == ([USER, ANSWER | {"weight": 0}], [])


MARKS = [
    ("label", False, True),
    ("label", "FALSE", "TRUE"),
    ("Label", 0, 1),
    ("label", -1.0, 1.0),
    ("label", "bad", "good"),
    ("kto_tag", False, True),
    ("isCorrect", "no", "yes"),
    ("reward", 0.0, 1.0),
    ("feedback", "thumbs_down", "thumbs_up"),
    ("flagged", True, False),
    ("weight", 0, 0.5),
]


@pytest.mark.parametrize(("name", "bad", "good"), MARKS)
@pytest.mark.parametrize("write", [write_jsonl, write_csv])
def test_an_answer_that_is_marked_bad_is_never_learned(tmp_path, write, name, bad, good):
    path = tmp_path / ("d.csv" if write is write_csv else "d.jsonl")
    for row, fields in [
        (lambda text: {"prompt": "Q", "completion": text}, {"format": "completion"}),
        (lambda text: {"messages": [USER, ANSWER | {"content": text}]}, {}),
        (lambda text: {"q": "Q", "a": text}, {"columns": {"prompt": "q", "completion": "a"}}),
        (lambda text: {"q": "Q", "a": text}, {"template": {"prompt": "{q}", "completion": "{a}"}}),
    ]:
        write(path, [row("5") | {name: bad}, row("4") | {name: good}])
        for kind in ("conversations", "blocks"):
            found = read(path, kind, **fields)
            assert [texts[-1] for texts in found.texts] == ["4"]
            assert name in found.skipped[0][1]


def test_a_mark_that_equals_its_answer_by_chance_is_still_a_mark(file):
    rows = [{"prompt": "1+1?", "completion": "0", "label": 0}, {"prompt": "1+1?", "completion": "2", "label": 1}]
    assert read(file(*rows)).texts == [["1+1?", "2"]]


def test_a_mark_may_be_nested(file):
    assert read(file(QA | {"meta": {"correct": False}})).examples == []


def test_an_answer_that_lost_a_comparison_is_warned_of(file):
    assert "format: preference" in read(file(QA | {"chosen": "So.", "rejected": "Because."})).warnings[0]
    assert "whatever their" not in str(read(file(QA | {"chosen": "Because.", "rejected": "So."})).warnings)


def test_a_class_or_a_rating_is_no_mark(file):
    path = file(*(QA | {"label": number, "rating": number} for number in range(3)))
    found = read(path, split="train[:2]")
    assert len(found.examples) == 2
    assert all(f"whatever their {name}" in str(found.warnings) for name in ("label", "rating"))


def test_a_row_of_totals_does_not_make_marks_a_class(file):
    assert len(read(file(*(QA | {"label": number % 2} for number in range(200)), QA | {"label": 100})).skipped) == 100


def test_with_no_need_for_answers_every_row_is_a_prompt(file):
    rows = [{"question": "Q", "id": 1}, {"text": "T", "label": 0}, QA | {"label": False}, {"prompt": ""}, QA]
    found = read(file(*rows), need_answer=False)
    assert (found.texts, found.warnings) == ([["Q"], ["T"], ["Why?"], [""], ["Why?", "Because."]], [])
    for fields in (
        {"columns": {"prompt": "mail", "completion": "reply"}},
        {"template": {"prompt": "{mail}", "completion": "{reply}"}},
    ):
        assert read(file({"mail": "M"}), need_answer=False, **fields).texts == [["M"]]
    path = file({"id": 1, "subject": "S", "body": "B", "team_label": "L"})
    assert read(path, need_answer=False, **advice_for(path, need_answer=False)[0]).texts == [["S\n\nB"]]
    assert read(file(QA | {"solution": "S"}), need_answer=False).texts == [["Why?"]]


CALL = {"name": "f", "arguments": {}}
SHAPES = [
    {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [USER, {"role": "assistant", "tool_calls": [{"function": CALL}]}],
    },
    {"system": [{"text": "S"}], "messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, ANSWER]},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": CALL}]},
    {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "contents": [{"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]}],
    },
    {
        "messages": [{"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": "R"}}]}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "f"}}]},
    },
    {
        "input": [USER],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]},
            CALL | {"type": "function_call"},
        ],
    },
    {"input": {"messages": [USER]}, "preferred_output": [ANSWER], "non_preferred_output": [ANSWER]},
    {"query": "Q", "tools": [{"name": "f"}], "answers": [CALL]},
    {
        "instruction": "I",
        "output": "O",
        "history": [USER, ANSWER],
        "chat_template_kwargs": {"custom_instructions": "S"},
    },
    {"text": "T"},
]


def objects_in(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for child in children for found in objects_in(child)]


@settings(max_examples=300, derandomize=True)
@given(st.sampled_from(SHAPES), st.data(), st.sampled_from(["zebra", 0, False, ["zebra"], {"a": "zebra"}]))
def test_a_new_field_anywhere_in_a_row_is_used_or_named(shape, data, value):
    row = json.loads(json.dumps(shape))
    data.draw(st.sampled_from(objects_in(row)))["novelty"] = value
    before = copy.deepcopy(row)
    try:
        found = RowReader(Dataset(source="/d"), list).read(row)
        assert "novelty" in str(found.left_out) + str(found.example)
    except MalformedRowError as error:
        assert "novelty" in str(error) or "no field named arguments" in str(error)
        assert "zebra" not in str(error)
    assert row == before
