import gzip
import io
import json

import pyarrow.parquet
import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.conversation import calls_of
from slurmtune_trainer.data.formats import to_conversation
from slurmtune_trainer.data.spool import spool_conversations
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.evaluate.calls import is_valid
from support.tiny import alpaca_rows, write_jsonl, xlam_rows

ROWS = xlam_rows(10)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
USER = {"role": "user", "content": "Hi"}


def spool(path, **fields):
    return spool_conversations([Dataset(source=str(path), **fields)], io.StringIO())


def conversations(path, **fields):
    return [conversation for _, conversation in spool(path, **fields)]


def as_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}], "tools": [{"name": "f"}]}


SAVED_FORMS = {
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "empty rows.jsonl": ("\n" + LINES.replace("\n", "\n \n{}\n")).encode(),
    "lines.json": LINES.rstrip().encode(),
    "ARRAY.JSON": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "capitals.jsonl": LINES.replace('"query"', '"Query"').encode(),
    "more columns.json": json.dumps([row | {"id": 7} for row in ROWS]).encode(),
    "unquoted.json": json.dumps(
        [row | {key: json.loads(row[key]) for key in ("tools", "answers")} for row in ROWS]
    ).encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "it's $(a) [file]*.parquet": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    assert spool(tmp_path / name).digest == spool(write_jsonl(tmp_path / "clean.jsonl", ROWS)).digest


BROKEN = {
    "a broken line": ("d.jsonl", LINES + '{"query": "secret\n', r"d.jsonl, line 11: not valid JSON"),
    "a broken array": ("d.json", '[\n{"a": 1},\n{"secret" 2}]', r"d.json, line 3: not valid JSON"),
    "no object": ("d.json", '["secret"]', "row 1: each row must be a JSON object"),
    "no rows": ("d.jsonl", "\n", "has no rows"),
    "other columns": ("d.jsonl", '{"Q": "secret", "A": "b"}', "line 1: the columns Q, A fit no format"),
    "broken arguments": ("d.jsonl", json.dumps(calling('{"secret": ')), "line 1: a tool call's arguments is not valid"),
    "args": ("d.jsonl", json.dumps(calling({})).replace("arguments", "args"), "no field named arguments"),
    "no content": ("d.jsonl", '{"messages": [{"role": "user", "value": "secret"}]}', "has no content"),
    "NaN": ("d.jsonl", json.dumps(calling({"a": float("nan")})), "such as NaN"),
    "no role": ("d.jsonl", '{"messages": [{"content": "secret"}]}', "needs a role"),
    "an image": ("d.jsonl", json.dumps({"messages": [USER | {"content": [{"type": "image_url"}]}]}), "image_url"),
    "half a character": ("d.jsonl", '{"instruction": "secret \\ud83d", "output": "b"}', "half a character"),
    "deep nesting": ("d.json", "[" * 100_000, "too deeply"),
    "UTF-16": ("d.jsonl", LINES.encode("utf-16"), "Save it as UTF-8"),
    "cut Parquet": ("d.parquet", as_parquet(ROWS)[:-20], "no whole Parquet file"),
    "cut gzip": ("d.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cut short"),
}


@pytest.mark.parametrize(("name", "content", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_named_with_its_place_but_never_quoted(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=words) as raised:
        spool(tmp_path / name)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("split", "expected"),
    [("[:3]", slice(3)), ("[8:]", slice(8, None)), ("[-2:]", slice(8, None)), ("[20%:50%]", slice(2, 5))],
)
def test_a_split_slices_a_file(tmp_path, split, expected):
    path = write_jsonl(tmp_path / "d.jsonl", ROWS)
    assert conversations(path, split=f"train{split}") == conversations(path)[expected]


def test_a_named_format_wins_over_detection(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [ROWS[0] | alpaca_rows()[0]])
    assert conversations(path)[0].tools
    assert not conversations(path, format="alpaca")[0].tools


def test_arguments_keep_their_types_and_gain_no_keys(tmp_path):
    arguments = [{"a": "1"}, {"a": 1}, {"b": None}]
    path = write_jsonl(tmp_path / "d.jsonl", map(calling, arguments))
    assert [calls_of(row.messages[1])[0]["arguments"] for row in conversations(path)] == arguments
    (tmp_path / "d.parquet").write_bytes(as_parquet([calling({"a": 1}), calling({"b": 2})]))
    assert calls_of(conversations(tmp_path / "d.parquet")[1].messages[1])[0]["arguments"] == {"b": 2}


def test_arguments_may_be_an_object_or_its_json():
    assert to_conversation(calling({"a": [1]})) == to_conversation(calling('{"a": [1]}'))


SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
ANSWER = {"role": "assistant", "content": "A"}
SPELLINGS = {
    "thinking": ({"messages": [ANSWER | {"thinking": "T"}]}, {"messages": [ANSWER | {"reasoning_content": "T"}]}),
    "loss": ({"messages": [ANSWER | {"loss": False}]}, {"messages": [ANSWER | {"weight": 0}]}),
    "context": ({"instruction": "I", "context": "C", "output": "A"}, {"instruction": "I", "input": "C", "output": "A"}),
    "an empty cell": ({"instruction": "Hi", "input": float("nan"), "output": "A"}, {"messages": [USER, ANSWER]}),
    "a merged table": ({"messages": None, "instruction": "Hi", "output": "A"}, {"messages": [USER, ANSWER]}),
    "a result that is a list": (
        {"messages": [{"role": "tool", "content": [{"type": "hotel"}]}]},
        {"messages": [{"role": "tool", "content": '[{"type": "hotel"}]'}]},
    ),
    "input_schema, with Python's types": (
        {
            "messages": [],
            "tools": [{"name": "f", "input_schema": {"type": "dict", "properties": {"a": {"type": "float"}}}}],
        },
        {"messages": [], "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
    ),
}


@pytest.mark.parametrize(("row", "plain"), SPELLINGS.values(), ids=SPELLINGS)
def test_other_tools_spellings_lose_nothing(row, plain):
    assert to_conversation(row) == to_conversation(plain)


def test_xlam_parameters_become_a_json_schema():
    parameters = {
        "type": {"type": "List[int]"},
        "b": {"type": "str, optional"},
        "c": {"type": "Callable", "default": 1},
    }
    tool = to_conversation({"query": "?", "answers": [], "tools": [{"name": "f", "parameters": parameters}]}).tools[0]
    assert tool["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "integer"}},
            "b": {"type": "string"},
            "c": {"default": 1},
        },
        "required": ["type"],
    }


def test_alpaca_has_a_system_prompt_and_a_history():
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Do", "input": "this", "output": 42}
    assert [message["content"] for message in to_conversation(row).messages] == ["S", "q", "a", "Do\n\nthis", "42"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("xlam_function_calling_1000.json", 1000),
        ("xlam_as_ms_swift_messages.json", 100),
        ("openai_tool_calls_drone.jsonl", 103),
        ("openai_chat_toy.jsonl", 5),
        ("typed_parts_reasoning_tool_use.jsonl", 49),
        ("multi_turn_messages.parquet", 178),
        ("alpaca_chinese.json", 1000),
        ("alpaca_cleaned_500.json", 500),
    ],
)
def test_public_files_are_read_whole(public_data, name, rows):
    assert len(conversations(public_data / name)) == rows


def test_xlam_references_fit_the_schemas_made_from_their_tools(public_data):
    rows = conversations(public_data / "xlam_function_calling_first_rows.jsonl", split="train[:300]")
    assert sum(is_valid(calls_of(row.messages[1]), row.tools) for row in rows) >= 0.97 * len(rows)
