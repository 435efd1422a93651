import json

import pytest

from slurmtune_trainer.data.store import Question
from slurmtune_trainer.data.tools import read_tools
from slurmtune_trainer.evaluate.calls import call_metrics, is_valid, read_hermes, read_json_list
from support.tiny import FORECAST

TOOLS = read_tools([FORECAST])
OSLO = {"name": "forecast", "arguments": {"city": "Oslo", "days": 1}}
LIMA = {"name": "forecast", "arguments": {"city": "Lima"}}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


def oslo(**arguments):
    return tagged(OSLO | {"arguments": arguments}, LIMA)


ANSWERS = {
    "the reference": (tagged(OSLO, LIMA), 1, 1),
    "in another order": (tagged(LIMA, OSLO), 1, 1),
    "after a remark": ("Let me look.\n" + tagged(OSLO, LIMA), 1, 1),
    "after reasoning": ("<think>Use ``` or <tool_call>?</think>" + tagged(OSLO, LIMA), 1, 1),
    "1.0 for 1": (oslo(days=1.0, city="Oslo"), 1, 1),
    "one call short": (tagged(OSLO), 1, 0),
    "one call twice": (tagged(OSLO, LIMA, LIMA), 1, 0),
    "a number as text": (oslo(city="Oslo", days="1"), 0, 0),
    "true for 1": (oslo(city="Oslo", days=True), 0, 0),
    "a missing argument": (oslo(days=1), 0, 0),
    "an invented argument": (oslo(city="Oslo", hours=1), 0, 0),
    "an invented tool": (tagged(OSLO | {"name": "weather"}), 0, 0),
    "a renamed field": (tagged({"name": "forecast", "parameters": {"city": "Oslo"}}), 0, 0),
    "in a fence": (f"```\n{tagged(OSLO, LIMA)}\n```", 0, 0),
    "cut off": (tagged(OSLO, LIMA)[:-30], 0, 0),
    "not an object": (tagged([1]), 0, 0),
    "prose": ("It is cold.", 0, 0),
}


@pytest.mark.parametrize(("answer", "valid", "exact"), ANSWERS.values(), ids=ANSWERS)
def test_answers_are_judged_as_they_stand(answer, valid, exact):
    question = Question("", "", [OSLO, LIMA], TOOLS)
    assert call_metrics([question], [answer], read_hermes) == {"valid_calls": valid, "exact_calls": exact}


def test_a_call_where_none_is_needed_is_false_even_if_broken():
    offered, plain = Question("", "", [], TOOLS), Question("", "", [], [])
    answers = ["No.", "<tool_call>{", "Hello"]
    assert call_metrics([offered, offered, plain], answers, read_hermes) == {"false_calls": 0.5}


def test_a_json_list_must_stand_bare():
    assert read_json_list(json.dumps([OSLO], indent=1), TOOLS).calls == [OSLO]
    assert read_json_list(f"```json\n{json.dumps([OSLO])}\n```", TOOLS).calls == []


@pytest.mark.parametrize("city", [{"$ref": "#/nowhere"}, {"type": "town"}])
def test_a_broken_schema_is_judged_by_argument_names(city):
    tools = read_tools([{"name": "forecast", "parameters": {"type": "object", "properties": {"city": city}}}])
    assert [is_valid([call], tools) for call in (LIMA, OSLO)] == [True, False]
