"""One exchange with a tool, as each vendor and library writes it."""

import json

import numpy
import pytest

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Pair, calls_of
from support.rows import read, write_csv
from support.tiny import write_jsonl

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "rain", "description": "Rain.", "parameters": SCHEMA}
ARGUMENTS, RESULT = {"city": "L'Aquila"}, {"mm": 0}
USER, ANSWER = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No."}
CALL = {"name": "rain", "arguments": ARGUMENTS}
MESSAGES = [
    USER,
    {"role": "assistant", "tool_calls": [{"function": CALL}]},
    {"role": "tool", "content": RESULT},
    ANSWER,
]


def said(role, key, *parts):
    return {"role": role, key: list(parts)}


EXCHANGES = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "rain", "description": "Rain.", "input_schema": SCHEMA}],
        "messages": [
            USER,
            said("assistant", "content", {"type": "tool_use", "id": "1", "name": "rain", "input": ARGUMENTS}),
            said("user", "content", {"type": "tool_result", "tool_use_id": "1", "content": json.dumps(RESULT)}),
            ANSWER,
        ],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "rain", "description": "Rain.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            said("user", "content", {"text": "Rain?"}),
            said("assistant", "content", {"toolUse": {"toolUseId": "1", "name": "rain", "input": ARGUMENTS}}),
            said("user", "content", {"toolResult": {"toolUseId": "1", "content": [{"json": RESULT}]}}),
            said("assistant", "content", {"text": "No."}),
        ],
    },
    "Vertex AI": {
        "systemInstruction": said("system", "parts", {"text": "Be brief."}),
        "tools": [{"functionDeclarations": [TOOL | {"parameters": SCHEMA | {"type": "OBJECT"}}]}],
        "contents": [
            said("user", "parts", {"text": "Rain?"}),
            said("model", "parts", {"functionCall": {"name": "rain", "args": ARGUMENTS}}),
            said("user", "parts", {"functionResponse": {"name": "rain", "response": RESULT}}),
            said("model", "parts", {"text": "No."}),
        ],
    },
    "Responses": {
        "instructions": "Be brief.",
        "tools": [TOOL | {"type": "function"}],
        "input": "Rain?",
        "output": [
            {"type": "function_call", "call_id": "1", "name": "rain", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "1", "output": json.dumps(RESULT)},
            said("assistant", "content", {"type": "output_text", "text": "No.", "annotations": []})
            | {"type": "message"},
        ],
    },
    "Glaive": {
        "system": f"SYSTEM: Be brief.\n{json.dumps(TOOL, indent=4)}\n",
        "chat": "USER: Rain?\n\n\nASSISTANT: <functioncall> "
        f"""{{"name": "rain", "arguments": '{json.dumps(ARGUMENTS)}'}} """
        f"<|endoftext|>\n\n\nFUNCTION RESPONSE: {json.dumps(RESULT)}\n\n\nASSISTANT: No. <|endoftext|>\n\n\n",
    },
    "SmolTalk2": {
        "chat_template_kwargs": {"custom_instructions": "Be brief.", "xml_tools": [str(TOOL)], "python_tools": []},
        "messages": [USER, ANSWER | {"content": f"<tool_call>{json.dumps(CALL)}</tool_call>"}, *MESSAGES[2:]],
    },
    "Phi": {"messages": [{"role": "system", "content": "Be brief.", "tools": json.dumps([TOOL])}, *MESSAGES]},
    "OpenAI": {"system_message": "Be brief.", "tools": [TOOL], "messages": MESSAGES},
}


@pytest.mark.parametrize("row", EXCHANGES.values(), ids=EXCHANGES)
@pytest.mark.parametrize(("name", "write"), [("d.jsonl", write_jsonl), ("pandas.csv", write_csv)])
def test_each_vendors_rows_are_read_whole(tmp_path, name, write, row):
    found = read(write(tmp_path / name, [row]))
    assert found.texts == [["Be brief.", "Rain?", "", json.dumps(RESULT), "No."]]
    assert calls_of(found.examples[0].messages[2]) == [CALL]
    assert found.examples[0].tools == [{"type": "function", "function": TOOL}]
    assert found.examples[0].trained_turns() == [2, 4]
    assert found.warnings == []


def test_a_question_and_its_answer_may_share_an_object(tmp_path):
    row = {"conversation": [{"system": "S", "input": "Q", "output": "A"}, {"human": "R", "assistant": "B"}]}
    assert read(write_jsonl(tmp_path / "d.jsonl", [row])).texts == [["S", "Q", "A", "R", "B"]]


THINKING = {
    "Bedrock": [
        said("assistant", "content", {"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "No."})
    ],
    "Vertex AI": [said("model", "parts", {"text": "Hm.", "thought": True}, {"text": "No."})],
    "Responses": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, ANSWER],
    "Harmony": [ANSWER | {"channel": "analysis", "content": "Hm."}, ANSWER | {"channel": "final"}],
}


@pytest.mark.parametrize("answer", THINKING.values(), ids=THINKING)
def test_each_vendors_thinking_is_thinking(tmp_path, answer):
    found = read(write_jsonl(tmp_path / "d.jsonl", [{"messages": [USER, *answer]}]))
    assert found.examples[0].messages == [USER, ANSWER | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize("switch", ["off", "On", True, 0, "high", {"effort": "low"}])
def test_a_switch_is_not_thinking(tmp_path, switch):
    rows = [
        {"input": [USER], "output": "No.", "reasoning": switch},
        {"messages": [USER, ANSWER | {"thinking": switch}]},
    ]
    found = read(write_jsonl(tmp_path / "d.jsonl", rows))
    assert [example.messages for example in found.examples] == [[USER, ANSWER]] * 2
    assert found.warnings == ["d.jsonl: fields left out: reasoning, message.thinking."]


@pytest.mark.parametrize(
    "flag", [{"train": False}, {"training": "False"}, {"loss_mask": 0}, {"masked": True}, {"label": False}]
)
def test_an_answer_that_is_flagged_has_no_weight(tmp_path, flag):
    found = read(
        write_jsonl(tmp_path / "d.jsonl", [{"messages": [USER | {"train": False}, ANSWER | flag, USER, ANSWER]}])
    )
    assert found.examples[0].messages == [USER, ANSWER | {"weight": 0}, USER, ANSWER]


@pytest.mark.parametrize(
    "answer",
    [
        ANSWER | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
        ANSWER | {"toolInvocations": [CALL]},
        ANSWER | {"value": "Yes."},
        said("assistant", "content", {"type": "text", "text": "No.", "weight": 0}),
    ],
)
def test_what_is_not_understood_of_an_answer_is_refused(tmp_path, answer):
    with pytest.raises(InputError, match="is not understood"):
        read(write_jsonl(tmp_path / "d.jsonl", [{"messages": [USER, answer]}]))


@pytest.mark.parametrize(
    "value", [{"role": "chef", "n": 2}, {"from": "Oslo", "to": "Å"}, ["a", 1], [{"type": "cat"}], []]
)
def test_an_answer_that_is_data_becomes_json(tmp_path, value):
    rows = [{"prompt": "Q", "completion": value}, {"messages": [USER, ANSWER | {"content": {"a": value}}]}]
    found = read(write_jsonl(tmp_path / "d.jsonl", rows))
    assert [json.loads(texts[1]) for texts in found.texts] == [value, {"a": value}]


WORSE = ANSWER | {"content": "It's \"dry\"} {'"}


def test_pairs_in_the_notation_of_pandas_and_numpy_are_messages(tmp_path):
    asking = said("user", "content", *[{"type": "text", "text": text} for text in ("Rain", "?")])
    asking["content"] = numpy.array(asking["content"])
    rows = [
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [WORSE]},
        {"prompt": "Rain?", "chosen": ANSWER, "rejected": WORSE},
        {"prompt": "", "chosen": numpy.array([asking, ANSWER]), "rejected": numpy.array([USER, WORSE])},
    ]
    assert read(write_csv(tmp_path / "d.csv", rows)).examples == [Pair([USER], [ANSWER], [WORSE], [])] * 3


def test_messages_in_a_cell_are_a_prompt_unless_they_are_finished(tmp_path):
    rows = [{"prompt": [USER], "completion": "No."}, {"prompt": json.dumps([USER, ANSWER]), "completion": "Polite."}]
    assert read(write_csv(tmp_path / "d.csv", rows)).texts == [["Rain?", "No."], list(rows[1].values())]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER], "rejected_response": WORSE["content"]},
        {"messages": [USER, ANSWER], "rejected_messages": [USER, WORSE]},
        {"query": "Rain?", "response": "No.", "rejected_response": WORSE["content"]},
    ],
)
def test_in_ms_swifts_pairs_the_rows_own_answer_is_the_chosen_one(tmp_path, row):
    path = write_jsonl(tmp_path / "d.jsonl", [row])
    assert read(path, "pairs").examples == read(path, None).examples == [Pair([USER], [ANSWER], [WORSE], [])]
    assert read(path).texts == [["Rain?", "No."]]
