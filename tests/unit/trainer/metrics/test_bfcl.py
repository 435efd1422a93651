import pytest

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.metrics.bfcl import is_accepted, read_cases
from slurmtune_trainer.metrics.tool_calls import is_valid
from support.tiny import write_jsonl

TYPES = {
    "scale": {"type": "float"},
    "at": {"type": "tuple", "items": {"type": "float"}},
    "style": {"type": "dict", "properties": {"label": {"type": "any"}}},
    "type": {"type": "any"},
}
QUESTION = {
    "id": "simple_0",
    "question": [[{"role": "user", "content": "Draw it."}]],
    "function": [{"name": "map.draw", "parameters": {"type": "dict", "properties": TYPES, "required": ["scale"]}}],
}
ANSWER = {"id": "simple_0", "ground_truth": [{"map.draw": {"scale": [2.0]}}]}


def calls(*arguments):
    return [{"name": "map.draw", "arguments": each} for each in arguments]


RANGE = {"low": [1], "high": [5, ""]}
ARGUMENTS = {
    "any accepted value": ({"a": "cm"}, {"a": ["m", "cm"]}, True),
    "another value": ({"a": "km"}, {"a": ["m", "cm"]}, False),
    "another case": ({"a": "CM"}, {"a": ["cm"]}, False),
    "an optional one left out": ({}, {"a": ["", 1]}, True),
    "a needed one left out": ({}, {"a": [1]}, False),
    "an unlisted one": ({"a": 1, "b": 1}, {"a": [1]}, False),
    "an empty string for a string": ({"a": ""}, {"a": ["", "m"]}, True),
    "an empty string for a number": ({"a": ""}, {"a": ["", 1]}, False),
    "2 for 2.0": ({"a": [2]}, {"a": [[2.0]]}, True),
    "true for 1": ({"a": True}, {"a": [1]}, False),
    "a list in another order": ({"a": [2, 1]}, {"a": [[1, 2]]}, False),
    "a list cut short": ({"a": [1]}, {"a": [[1, 2]]}, False),
    "an object": ({"a": {"low": 1}}, {"a": [RANGE]}, True),
    "an object that lacks a key": ({"a": {"high": 5}}, {"a": [RANGE]}, False),
    "an object with another key": ({"a": {"low": 1, "step": 1}}, {"a": [RANGE]}, False),
    "the choices themselves": ({"a": RANGE}, {"a": [RANGE]}, False),
    "a list of objects": ({"a": [{"low": 1}, {"low": 1, "high": 5}]}, {"a": [[RANGE, RANGE]]}, True),
    "a deeper object as it stands": ({"a": {"b": {"c": [1]}}}, {"a": [{"b": [{"c": [1]}]}]}, True),
    "no object": ([], {}, False),
}


@pytest.mark.parametrize(("given", "accepted", "expected"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_arguments_are_compared_with_their_accepted_values(given, accepted, expected):
    assert is_accepted(calls(given), calls(accepted)) is expected


def test_each_call_needs_an_entry_of_its_own():
    truth = calls({"a": [1, 2]}, {"a": [1]})
    answers = {(1, 2): True, (2, 1): True, (2, 2): False, (1,): False, (1, 1, 2): False, (): False}
    assert {values: is_accepted(calls(*({"a": a} for a in values)), truth) for values in answers} == answers
    assert not is_accepted([None, {"name": "other", "arguments": {"a": 1}}], truth)


def test_pythons_types_are_checked():
    [case] = read_cases([("row", QUESTION | {"id": "irrelevance_0"})], None)
    assert is_valid(calls({"scale": 2, "at": [1.5, 2], "style": {"label": 3}, "type": [None]}), case.tools)
    for wrong in ({"scale": "2"}, {"at": 1}, {"at": ["1"]}, {"style": "bold"}):
        assert not is_valid(calls({"scale": 2} | wrong), case.tools)


MISTAKES = {
    "no answers": ({}, None, "not in possible_answer/"),
    "another file's answers": ({}, [ANSWER | {"id": "parallel_0"}], "has no answer to simple_0"),
    "questions as answers": ({}, [QUESTION], "line 1: a BFCL answer needs id and ground_truth"),
    "two answers": ({}, [ANSWER, ANSWER | {"ground_truth": []}], "line 2: simple_0 has two different answers"),
    "code as an answer": ({}, [ANSWER | {"ground_truth": ["draw(2)"]}], "must have the shape"),
    "several turns": ({"question": QUESTION["question"] * 2}, [ANSWER], "multi-turn"),
    "no messages": ({"question": [["Draw it."]]}, [ANSWER], "row 7: question must list messages"),
    "an unknown role": ({"question": [[{"role": "User", "content": "Hi"}]]}, [ANSWER], "row 7: a role must be"),
    "a nameless tool": ({"function": [{}]}, [ANSWER], "row 7: a tool has no name"),
}


@pytest.mark.parametrize(("change", "answers", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_either_file_is_named(tmp_path, change, answers, words):
    with pytest.raises(InputError, match=words):
        list(read_cases([("row 7", QUESTION | change)], answers and write_jsonl(tmp_path / "a.json", answers)))
