import json

import pytest

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.examples import Conversation, Document, MalformedRowError, Pair
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.formats.row_reader import RowReader

USER = {"role": "user", "content": "Hi"}


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}], "tools": [{"name": "f"}]}


def test_arguments_may_be_an_object_or_its_json():
    assert to_example(calling({"a": [1]})) == to_example(calling('{"a": [1]}'))


SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
ANSWER = {"role": "assistant", "content": "A"}
SPELLINGS = {
    "Anthropic's parts": (
        {
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "R"}]},
            ]
        },
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}]},
                {"role": "tool", "tool_call_id": "1", "content": "R"},
            ]
        },
    ),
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
    assert to_example(row) == to_example(plain)


def test_xlam_parameters_become_a_json_schema():
    parameters = {
        "type": {"type": "List[int]"},
        "b": {"type": "str, optional"},
        "c": {"type": "Callable", "default": 1},
    }
    tool = to_example({"query": "?", "answers": [], "tools": [{"name": "f", "parameters": parameters}]}).tools[0]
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
    assert [message["content"] for message in to_example(row).messages] == ["S", "q", "a", "Do\n\nthis", "42"]


CALL = {"name": "f", "arguments": {"a": "</tool_call>"}}
CALLED = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "R"}, ANSWER]


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


WITH_TOOLS = {
    "sharegpt": sharegpt(("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "R"), ("gpt", "A"))
    | {"tools": '[{"name": "f"}]'},
    "hermes": sharegpt(
        ("system", "<tools>\n[{'name': 'f'}]\n</tools>"),
        ("human", "Hi"),
        ("gpt", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
        ("human", "<tool_response>\nR\n</tool_response>"),
        ("gpt", "A"),
    ),
    "legacy functions": {
        "functions": [{"name": "f"}],
        "messages": [USER, {"role": "assistant", "function_call": CALL}, {"role": "function", "content": "R"}, ANSWER],
    },
    "conversational completion": {"prompt": CALLED[:1], "completion": CALLED[1:], "tools": [{"name": "f"}]},
}


@pytest.mark.parametrize("row", WITH_TOOLS.values(), ids=WITH_TOOLS)
def test_calls_and_results_become_structured(row):
    assert to_example(row) == to_example({"messages": CALLED, "tools": [{"name": "f"}]})


def test_tags_stay_text_in_a_row_with_neither_tools_nor_results():
    messages = [USER, ANSWER | {"content": '<tool_call>{"name": "f"}</tool_call>'}]
    assert to_example({"messages": messages}).messages == messages


WORSE = ANSWER | {"content": "B"}
PAIRS = {
    "texts": {"prompt": "Hi", "chosen": "A", "rejected": "B"},
    "messages": {"prompt": [USER], "chosen": [ANSWER], "rejected": [WORSE]},
    "implicit": {"chosen": [USER, ANSWER], "rejected": [USER, WORSE]},
    "repeated prompt": {"prompt": "Hi", "chosen": [USER, ANSWER], "rejected": [USER, WORSE]},
    "in CSV cells": {"chosen": json.dumps([USER, ANSWER]), "rejected": json.dumps([USER, WORSE])},
    "openai": {"input": {"messages": [USER]}, "preferred_output": [ANSWER], "non_preferred_output": [WORSE]},
    "hh": {"chosen": "\n\nHuman: Hi\n\nAssistant: A", "rejected": "\n\nHuman: Hi\n\nAssistant: B"},
    "sharegpt": sharegpt(("human", "Hi")) | {"chosen": {"from": "gpt", "value": "A"}, "rejected": WORSE},
}


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_every_shape_of_a_pair_gives_the_same_one(row):
    assert to_example(row) == Pair([USER], [ANSWER], [WORSE], [])


def test_a_row_that_fits_both_is_a_pair_only_on_request():
    row = {"instruction": "Hi", "output": "A", "chosen": "A", "rejected": "B"}
    assert to_example(row) == Conversation([USER, ANSWER], [])
    assert to_example(row, prefer_pairs=True) == to_example(row, "preference") == to_example(PAIRS["texts"])


def test_mapped_columns_decide_the_format():
    assert to_example({"prompt": "Hi", "answer": "A", "Body": "T"}, columns={"text": "Body"}) == Document("T")


@pytest.mark.parametrize(
    ("row", "columns", "words"),
    [
        ({"Q": "a"}, {"promt": "Q"}, "unknown key promt"),
        ({"Q": "a"}, {"text": "T"}, "names T, which is not among the columns Q"),
        ({"problem": "a", "solution": "b", "answer": "c"}, {}, "could each be the completion"),
        ({"text": "a", "images": ["a.png"]}, {}, "has images"),
        ({"messages": [ANSWER | {"weight": 0.5}]}, {}, "0 or 1"),
        ({"chosen": "a", "rejected": "b"}, {}, "no prompt"),
        ({"data": [{"text": "a"}]}, {}, "inside data"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(row, columns, words):
    with pytest.raises(MalformedRowError, match=words):
        RowReader(Dataset(source="/d", columns=columns), list).read(row)
