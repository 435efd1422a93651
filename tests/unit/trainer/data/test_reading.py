import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow.parquet
import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import calls_of
from slurmtune_trainer.data.formats.row_limits import MAX_ROW_CHARACTERS
from slurmtune_trainer.data.sources.dataset import examples_of
from slurmtune_trainer.data.sources.readers import read_rows
from slurmtune_trainer.metrics.tool_calls import is_valid
from support.tiny import alpaca_rows, write_jsonl, xlam_rows

ROWS = xlam_rows(10)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
USER = {"role": "user", "content": "Hi"}


def conversations(path, **fields):
    return [example for _, example in examples_of(Dataset(source=str(path), **fields))]


def as_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])
    return buffer.getvalue().encode()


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
    "plain.csv": as_csv(ROWS),
    "titled.csv": b"Export, May\r\n;;\r\n" + as_csv(ROWS, ";") + b";;\r\n",
    "tabs.tsv": as_csv(ROWS, "\t"),
    "from jq.json": "".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "packed.csv.bz2": bz2.compress(as_csv(ROWS)),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "packed.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "it's $(a) [file]*.parquet": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    assert conversations(tmp_path / name) == conversations(write_jsonl(tmp_path / "clean.jsonl", ROWS))


BROKEN = {
    "a broken line": ("d.jsonl", LINES + '{"query": "secret\n', r"d.jsonl, line 11: not valid JSON"),
    "a broken array": ("d.json", '[\n{"text": "a"},\n{"secret" 2}]', r"d.json, line 3: not valid JSON"),
    "no object": ("d.json", '["secret"]', "row 1: each row must be a JSON object"),
    "no rows": ("d.jsonl", "\n", "has no rows"),
    "other columns": ("d.jsonl", '{"Q": "secret", "A": "b"}', "line 1: the columns Q, A fit no format"),
    "broken arguments": ("d.jsonl", json.dumps(calling('{"secret": ')), "line 1: a tool call's arguments is not valid"),
    "args": ("d.jsonl", json.dumps(calling({})).replace("arguments", "argv"), "no field named arguments"),
    "no content": ("d.jsonl", '{"messages": [{"role": "user", "words": "secret"}]}', "has no content"),
    "NaN": ("d.jsonl", json.dumps(calling({"a": float("nan")})), "such as NaN"),
    "no role": ("d.jsonl", '{"messages": [{"content": "secret"}]}', "needs a role"),
    "an image": ("d.jsonl", json.dumps({"messages": [USER | {"content": [{"type": "image_url"}]}]}), "image_url"),
    "half a character": ("d.jsonl", '{"instruction": "secret \\ud83d", "output": "b"}', "half a character"),
    "deep nesting": ("d.json", "[" * 100_000, "too deeply"),
    "a cut array": ("d.json", json.dumps(ROWS)[:-1], "cut short"),
    "deep in a string": ("d.jsonl", json.dumps(calling("[" * 200 + "]" * 200)), "limit is 100 levels"),
    "a giant number": ("d.jsonl", '{"text": ' + "1" * 5000 + "}", "thousands of digits"),
    "a stray comma": ("d.csv", 'prompt,completion\n"a\nb",c\nsecret,b,c', "line 4: the row has 3 cells"),
    "an open quote": ("d.csv", 'prompt,completion\n"secret,b\nc,d', "line 2: not valid CSV"),
    "twin columns": ("d.csv", "text,text\nsecret,b", "same name"),
    "a workbook": ("d.xlsx", "", ".xlsx files are not read"),
    "UTF-16": ("d.jsonl", LINES.encode("utf-16"), "Save it as UTF-8"),
    "cut Parquet": ("d.parquet", as_parquet(ROWS)[:-20], "no whole Parquet file"),
    "cut gzip": ("d.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cut short"),
}


@pytest.mark.parametrize(("name", "content", "words"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_named_with_its_place_but_never_quoted(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=words) as raised:
        conversations(tmp_path / name)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("split", "expected"),
    [("[:3]", slice(3)), ("[8:]", slice(8, None)), ("[-2:]", slice(8, None)), ("[20%:50%]", slice(2, 5))],
)
def test_a_split_slices_a_file(tmp_path, split, expected):
    path = write_jsonl(tmp_path / "d.jsonl", ROWS)
    assert conversations(path, split=f"train{split}") == conversations(path)[expected]


def test_a_named_format_chooses_between_two_that_fit(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [ROWS[0] | alpaca_rows()[0]])
    assert calls_of(conversations(path, format="xlam")[0].messages[-1])
    assert not calls_of(conversations(path, format="alpaca")[0].messages[-1])


def test_arguments_keep_their_types_and_gain_no_keys(tmp_path):
    arguments = [{"a": "1"}, {"a": 1}, {"b": None}]
    path = write_jsonl(tmp_path / "d.jsonl", map(calling, arguments))
    assert [calls_of(row.messages[1])[0]["arguments"] for row in conversations(path)] == arguments
    (tmp_path / "d.parquet").write_bytes(as_parquet([calling({"a": 1}), calling({"b": 2})]))
    assert calls_of(conversations(tmp_path / "d.parquet")[1].messages[1])[0]["arguments"] == {"b": 2}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("xlam_function_calling_1000.json", 1000),
        ("xlam_as_ms_swift_messages.json", 100),
        ("openai_tool_calls_drone.jsonl", 103),
        ("openai_chat_toy.jsonl", 5),
        ("typed_parts_reasoning_tool_use.jsonl", 49),
        ("multi_turn_messages.parquet", 178),
        ("sharegpt_glaive_tool_calls.json", 300),
        ("hermes_tool_call_tags.jsonl", 2),
        ("preference_sharegpt.json", 300),
        ("preference_alpaca_format.json", 1100),
        ("pretrain_wikipedia.txt", 30),
        ("text_column_wikisql.jsonl", 1000),
        ("gsm8k_question_answer.parquet", 1319),
        ("alpaca_chinese.json", 1000),
        ("alpaca_cleaned_500.json", 500),
    ],
)
def test_public_files_are_read_whole(public_data, name, rows):
    assert len(conversations(public_data / name)) == rows


def test_xlam_references_fit_the_schemas_made_from_their_tools(public_data):
    rows = conversations(public_data / "xlam_function_calling_first_rows.jsonl", split="train[:300]")
    assert sum(is_valid(calls_of(row.messages[1]), row.tools) for row in rows) >= 0.97 * len(rows)


@pytest.mark.parametrize(
    ("name", "words"),
    [("bfcl", "no answers.*slurmtune score"), ("korean_chatbot_qa.csv", "columns: {prompt: Q, completion: A}")],
)
def test_public_files_that_cannot_be_trained_on_as_they_are_say_why(public_data, name, words):
    with pytest.raises(InputError, match=words):
        conversations(public_data / name)


def test_csv_cells_stay_text(tmp_path):
    (tmp_path / "d.csv").write_text('Q, A\n007, NA\nnull, "a\nb"\n')
    rows = conversations(tmp_path / "d.csv", columns={"prompt": "q", "completion": "A"})
    assert [turn["content"] for row in rows for turn in row.messages] == ["007", "NA", "null", "a\nb"]


@pytest.mark.parametrize("name", ["d.json", "d.csv", "d.txt"])
def test_a_giant_row_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"text": "' + "a" * MAX_ROW_CHARACTERS)
    with pytest.raises(InputError, match="line 1: the row is over the limit"):
        conversations(tmp_path / name)


def test_an_array_streams_and_keeps_its_numbers(tmp_path):
    rows = [{"text": "\U0001f600" * (number % 50), "n": [2**70, 0.1, True, None]} for number in range(6000)]
    (tmp_path / "d.json").write_text(json.dumps(rows, indent=2))
    tracemalloc.start()
    same = all(row == read for row, (_, read) in zip(rows, read_rows(tmp_path / "d.json", "d.json"), strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert same
    assert peak < (tmp_path / "d.json").stat().st_size / 4


def test_a_folder_saved_by_datasets_has_its_splits(tmp_path):
    from datasets import Dataset as Table
    from datasets import DatasetDict

    DatasetDict(train=Table.from_list(ROWS[:7]), test=Table.from_list(ROWS[7:])).save_to_disk(tmp_path / "saved")
    clean = conversations(write_jsonl(tmp_path / "clean.jsonl", ROWS))
    assert [conversations(tmp_path / "saved", split=split) for split in ("train", "test")] == [clean[:7], clean[7:]]
