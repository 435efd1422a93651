import json

import pytest

from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.metrics.tool_calls import call_metrics, is_valid, judge, parse_hermes, parse_json_list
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
    assert judge(parse_hermes(answer, TOOLS), [OSLO, LIMA], TOOLS) == {"validCalls": valid, "exactCalls": exact}


def test_a_call_where_none_is_needed_is_false_even_if_broken():
    answers = [("No.", TOOLS), ("<tool_call>{", TOOLS), ("Hello", [])]
    verdicts = [judge(parse_hermes(answer, tools), [], tools) for answer, tools in answers]
    assert verdicts == [{"falseCalls": False}, {"falseCalls": True}, {}]


def test_each_metric_counts_only_its_own_prompts():
    verdicts = [{"validCalls": True, "exactCalls": False}, {}, {"falseCalls": True}, {"falseCalls": False}]
    measured = {metric: (estimate.value, estimate.samples) for metric, estimate in call_metrics(verdicts).items()}
    assert measured == {"validCalls": (1, 1), "exactCalls": (0, 1), "falseCalls": (0.5, 2)}
    assert call_metrics([{}]) == {}


@pytest.mark.parametrize("value", ["NaN", "-Infinity", "[" * 100_000], ids=["NaN", "infinity", "endless nesting"])
def test_what_is_not_json_is_no_call(value):
    call = f'{{"name": "forecast", "arguments": {{"days": {value}}}}}'
    for reading in (parse_hermes(f"<tool_call>{call}</tool_call>", TOOLS), parse_json_list(f"[{call}]", TOOLS)):
        assert (reading.attempted, reading.calls) == (True, [])


def test_a_json_list_must_stand_bare():
    assert parse_json_list(json.dumps([OSLO], indent=1), TOOLS).calls == [OSLO]
    assert parse_json_list(f"```json\n{json.dumps([OSLO])}\n```", TOOLS).calls == []


@pytest.mark.parametrize("city", [{"$ref": "#/nowhere"}, {"$ref": "#/properties/city"}, {"type": "town"}])
def test_a_broken_schema_is_judged_by_argument_names(city):
    tools = read_tools([{"name": "forecast", "parameters": {"type": "object", "properties": {"city": city}}}])
    assert [is_valid([call], tools) for call in (LIMA, OSLO)] == [True, False]
