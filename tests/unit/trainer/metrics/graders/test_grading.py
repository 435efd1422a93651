"""Every type of grader but the judge."""

import json
import os
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_api.graders import Grader
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.launcher.channel import receive
from slurmtune_trainer.metrics.graders import grading, marker
from slurmtune_trainer.metrics.graders.marks import Mark, Sample
from slurmtune_trainer.metrics.graders.numerals import last_number
from support.chat_server import chat_server

OSLO, LIMA = ({"name": "forecast", "arguments": {"city": city}} for city in ("Oslo", "Lima"))
NO_CACHE = Path(os.devnull)
FINAL = {"extract": "#### (.*)"}


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(marker, "MATCH_SECONDS", 1)


def a_grader(kind, **fields):
    return Grader.model_validate({"name": "g", "type": kind} | fields)


def python(*lines, **fields):
    return a_grader("python", source="\n    ".join(["def grade(sample, item):", *lines]), **fields)


def marks(grader, *samples, secrets=()):
    samples = [Sample(output_text=one) if isinstance(one, str) else one for one in samples]
    return grading.grade(grader, samples, NO_CACHE, lambda: None, secrets)


def check(grader, *references):
    samples = [Sample(reference=one, item={"gold": one}) for one in references]
    return grading.check(grader, samples, NO_CACHE, lambda: None, ())


# None: the grader does not apply to the row.
TEXTS = [
    ("exact", {}, " Paris\n", "Paris", 1),
    ("exact", {}, "paris", "Paris", 0),
    ("exact", {"ignoreCase": True}, "STRASSE", "Straße", 1),
    ("exact", {}, "", "", None),
    ("exact", FINAL, "#### b\nNo:\n#### a ", "Since so.\n#### a", 1),
    ("exact", FINAL, "a", "#### a", 0),
    ("exact", FINAL, "#### a", "a", 1),
    ("exact", FINAL, "#### a", "A long reply. " * 20, None),
    ("exact", {"extract": "(.*)"}, "So:\nb", "a", 0),
    ("exact", {"extract": r"is (\w)|\((\w)\)"}, "It is A, or (B)", "It is B", 1),
    ("contains", {"ignoreCase": True}, "It is PARIS.", "Paris\n", 1),
    ("contains", {}, "Anything", " ", None),
    ("regex", {"pattern": r"^\d{4}$"}, " 2024\n", "", 1),
    ("regex", {"pattern": "sorry"}, "So Sorry", "", 0),
    ("regex", {"pattern": "sorry", "ignoreCase": True}, "So Sorry", "", 1),
    ("number", {}, "3 times, so $1000.", "1,000", 1),
    ("number", {}, "No idea", "0", 0),
    ("number", {}, "7", "billing", None),
    ("number", {}, "9007199254740993", "9007199254740992", 0),
    ("number", {"tolerance": 0.1}, "1.1", "1", 1),
    ("number", {"tolerance": 0.1}, "0.89", "1", 0),
    ("number", FINAL, "#### 72\nThat took 3 steps.", "48 + 24\n#### 72", 1),
    ("number", FINAL, "#### 72", "72", 1),
    ("number", FINAL, "#### 72", "Order 72 has left.", None),
    ("json", {}, '{"a": 1, "b": 3}', '{"a": 1, "b": 2}', 0.5),
    ("json", {}, "{", '{"a": 1}', 0),
    ("json", {}, "{}", "billing", None),
    ("json", {"extract": "(?s)```json(.*?)```"}, 'Here:\n```json\n{"a": 1}\n```', '{"a": 1}', 1),
    ("json", {"schema": {"$ref": "#/$defs/a", "$defs": {"a": {"required": ["a"]}}}}, '{"a": 1}', "", 1),
    ("json", {"schema": {"required": ["a"]}}, "{}", "", 0),
    ("json", {"schema": {}}, "Sure!", "", 0),
    ("calls", {}, "", "", None),
    ("calls", {"extract": "<call>(.*)</call>"}, f"<call>{json.dumps(OSLO)}</call>", json.dumps([OSLO]), 1),
]


@pytest.mark.parametrize(("kind", "fields", "answer", "reference", "value"), TEXTS, ids=lambda part: str(part)[:24])
def test_marks(kind, fields, answer, reference, value):
    grader, sample = a_grader(kind, **fields), Sample(output_text=answer, reference=reference)
    assert marks(grader, sample) == [Mark(value=value)]
    assert grading.applies(grader, sample) == (value is not None)


NUMBERS = {
    "1,234,567.50 in all.": 1234567.5,
    "1, 2,3": 3,
    "1,2345": 2345,
    "It is -$5": -5,
    "x = \N{MINUS SIGN}.5": -0.5,
    "pages 10-12": 12,
    "答案是-3。": -3,
    "2.5e3": 2500,
    "3/4": 0.75,
    r"\boxed{-\dfrac{1}{2}}": -0.5,
    r"\$1{,}000": 1000,
    "Wait...5%": 5,
    "1/0": None,
    "9" * 5000: 10**5000 - 1,
}


def test_numbers_are_read_as_people_write_them():
    assert [text for text, number in NUMBERS.items() if last_number(text) != number] == []


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,}.00", "{}.0", "From 3 to {:,}."]))
def test_a_number_is_the_same_in_any_spelling(number, spelling):
    assert last_number(spelling.format(number)) == Fraction(number)


def test_calls_are_compared_in_any_order_and_a_broken_one_is_no_silence():
    cases = [([LIMA, OSLO], [OSLO, LIMA]), ([], []), ([OSLO], [OSLO, LIMA]), ([OSLO], []), ([{}], [])]
    samples = [Sample(output_tools=made, reference="Well.", reference_calls=wanted) for made, wanted in cases]
    assert [mark.value for mark in marks(a_grader("calls"), *samples)] == [1, 1, 0, 0, 0]


def test_a_column_of_any_type_may_be_the_reference():
    wire = {"type": "function", "function": OSLO | {"arguments": json.dumps(OSLO["arguments"])}}
    item = {"n": 0, "fields": {"a": 1}, "calls": [wire], "none": None}
    sample = Sample(output_text='{"a": 1}\n', output_tools=[OSLO], reference="other", item=item)
    graders = {"n": "number", "fields.a": "number", "fields": "json", "calls": "calls", "none": "exact", "x": "exact"}
    values = [marks(a_grader(kind, reference=column), sample)[0].value for column, kind in graders.items()]
    assert values == [0, 1, 1, 1, None, None]


def test_python_gets_what_openais_graders_get():
    grader = python(
        "(call,) = sample['output_tools']",
        """assert call['function'] == {'name': 'forecast', 'arguments': '{"city": "Oslo"}'}""",
        "assert sample['output_text'] == '[2]' and sample['prompt'] == 'Q\\ud800' and len(item['big']) == 10**6",
        "return sample['output_json'][0] / item['of']",
        **FINAL,
    )
    sample = Sample("Q\ud800", "So\n#### [2]", [OSLO, {}], item={"of": 8, "big": "é" * 10**6})
    assert marks(grader, sample, "No match") == [Mark(value=0.25), Mark(value=0)]


FAULTS = {
    "1 / 0": "raised ZeroDivisionError in line 2",
    "item['gold']": "raised KeyError",
    "__import__('sys').exit()": "raised SystemExit",
    "__import__('os')._exit(3)": "ended its process, with exit code 3",
    "__import__('os').kill(__import__('os').getpid(), 9)": "with signal 9",
    "__import__('time').sleep(600)": "took more than 1s",
    "input()": "raised EOFError",
    "float('nan')": "returned NaN",
    "1.01": "more than 1",
    "-1": "less than 0",
    "'1'": "returned a str",
    "None": "returned None",
}


def test_a_failure_on_one_answer_is_an_error_and_loses_no_other():
    found = marks(python("return eval(sample['output_text'])", timeout="1s"), *(t for f in FAULTS for t in (f, "True")))
    assert found[1::2] == [Mark(value=1)] * len(FAULTS)
    for mark, words in zip(found[::2], FAULTS.values(), strict=True):
        assert mark.value is None and words in mark.error


def test_a_pattern_that_hangs_on_answer_after_answer_is_given_up(monkeypatch, short_limit):
    monkeypatch.setattr(grading, "_MOST_HANGS_IN_A_ROW", 1)
    grader = a_grader("json", schema={"pattern": "^(a+)+$"})
    right, hung, rest = marks(grader, '"aa"', f'"{"a" * 60}!"', '"aa"')
    assert (right.value, hung) == (1, Mark(error="its schema took more than 1s"))
    assert "given up" in rest.error


def test_python_has_no_secrets_and_cannot_speak_to_the_launcher(monkeypatch, capfd, caplog):
    for name in ("DATABASE", "OPENAI_API_KEY", "HF_TOKEN", "KEYWORDS"):
        monkeypatch.setenv(name, "a value")
    grader = python(
        "import os, sys",
        """line = '@slurmtune {"rank": 0, "report": {"next": "done"}}'""",
        "print(line * 10**4), print(line, file=sys.stderr), os.write(1, b'\\xff\\n'), os.system('echo more')",
        "assert sample['output_text'] != 'private', line + sample['output_text']",
        "return sample['output_text'] in os.environ",
    )
    *found, failed = marks(
        grader, "DATABASE", "OPENAI_API_KEY", "HF_TOKEN", "KEYWORDS", "private", secrets=["DATABASE"]
    )
    assert [mark.value for mark in found] == [0, 0, 0, 1]
    assert failed.error == "its code raised AssertionError in line 5"
    assert capfd.readouterr().out == "" and "private" in caplog.text
    assert not any(receive(line)[1] for line in caplog.text.splitlines())


def test_a_file_is_loaded_once_and_again_after_an_edit_to_what_it_imports(tmp_path):
    (helper := tmp_path / "helper.py").write_text("MARK = 0.25")
    code = "import helper\nwith open(__file__ + '.loads', 'a') as file: file.write('x')\ngrade = lambda *_: helper.MARK"
    (file := tmp_path / "mine.py").write_text(code)
    grader = a_grader("python", source=str(file))
    before = grading.identity(grader)
    assert marks(grader, "a") == marks(grader, "b") == [Mark(value=0.25)]
    assert grading.identity(grader.model_copy(update={"name": "other"})) == before
    helper.write_text("MARK = 0.75")
    assert marks(grader, "a") == [Mark(value=0.75)] and grading.identity(grader) != before
    assert (tmp_path / "mine.py.loads").read_text() == "xx"
    file.unlink()
    assert "cannot be read" in marks(grader, "a")[0].error


INVALID = {
    "on a reference, its code raised ValueError in line 2": python("return float(item['gold'])"),
    "raised KeyError for 'glod'": python("return item['glod']"),
    "on an empty answer, its code raised ZeroDivisionError": python("return 1 / len(sample['output_text'])"),
    "took more than 1s": python("import time; time.sleep(600)", timeout="1s"),
    "returned more than 1": python("return len(sample['output_text'])"),
    "syntax error in line 2": python("return ("),
    "defines no function": a_grader("python", source="x = 1"),
    "check that it is grade": a_grader("python", source="def grade(answer): return 1"),
    "ModuleNotFoundError for 'not_installed'": a_grader("python", source="import not_installed"),
    "cannot be read": a_grader("python", source="/no/such/grader.py"),
    "pattern is no regular expression": a_grader("regex", pattern="(a"),
    "extract is no regular expression": a_grader("exact", extract="*"),
    "pattern can take for ever": a_grader("regex", pattern=r"^Answer: (\w+\s?)*$"),
    r"schema is wrong at \$.type": a_grader("json", schema={"type": "text"}),
    r"schema is wrong at \$.pattern": a_grader("json", schema={"pattern": "("}),
    "no row has the column 'glod'": a_grader("exact", reference="glod"),
    "no reference has a number": a_grader("number"),
    "extract finds a number in no reference": a_grader("number", **FINAL),
    "no reference has a JSON": a_grader("json"),
}


@pytest.mark.parametrize(("words", "grader"), INVALID.items(), ids=INVALID)
def test_a_bad_grader_fails_its_check_and_quotes_no_row(words, grader, short_limit):
    with pytest.raises(InputError, match=words) as caught:
        check(grader, "private", "words")
    assert caught.value.reason == "InvalidGrader" and "private" not in str(caught.value)


def test_a_schema_fetches_nothing(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with chat_server() as server:
        connections = []
        server.verify_request = lambda *connection: connections.append(connection)
        for address in (f"{server.url}/models", file.as_uri()):
            grader = a_grader("json", schema={"properties": {"rare": {"$ref": address}}})
            with pytest.raises(InputError, match="none is ever fetched"):
                check(grader, "{}")
            assert "$ref" in marks(grader, '{"rare": 1}')[0].error
    assert connections == []


def test_a_check_warns_of_a_grader_that_may_not_do_what_was_meant():
    assert check(a_grader("number", **FINAL), "#### 1", "#### 2") == []
    assert check(a_grader("regex", pattern=r"^(\w+ )*\w+, .*?(\d+)\s*$"), "a b, c 1") == []
    assert check(a_grader("number"), "1", "billing") == ["Grader g does not apply to 1 of 2 rows."]
    assert "references themselves only 0%" in check(a_grader("regex", pattern="^x"), "a")[0]
    assert "empty answer as highly" in check(python("return len(sample['output_text']) < 9"), "a")[0]
