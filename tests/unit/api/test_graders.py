import pytest
from pydantic import ValidationError

from slurmtune_api.graders import Grader

JUDGE = {"type": "judge", "url": "https://judge.example/v1", "model": "m"}
WRONG = {
    "pattern is only for type regex": {"type": "exact", "pattern": "a"},
    "ignoreCase is only for type exact or contains or regex": {"type": "number", "ignoreCase": False},
    "tolerance is only": {"type": "json", "tolerance": 0},
    "schema is only": {"type": "calls", "schema": {}},
    "url is only": {"type": "exact", "url": JUDGE["url"]},
    "source is only": JUDGE | {"source": "/a.py"},
    "timeout is only": {"type": "exact", "timeout": "1s"},
    "type regex needs pattern": {"type": "regex"},
    "type judge needs model": JUDGE | {"model": None},
    "type python needs source": {"type": "python"},
    "absolute path": {"type": "python", "source": "graders/brief.py"},
    "no password": JUDGE | {"url": "https://me:secret@judge.example/v1"},
    "or query": JUDGE | {"url": "https://judge.example/v1?key=secret"},
}


@pytest.mark.parametrize(("words", "fields"), WRONG.items(), ids=WRONG)
def test_a_field_belongs_to_its_type(words, fields):
    with pytest.raises(ValidationError, match=words):
        Grader.model_validate({"name": "g"} | fields)


@pytest.mark.parametrize(
    "fields",
    [
        JUDGE | {"prompt": "Is it kind?", "keyVariable": "JUDGE_KEY", "timeout": "1m"},
        {"type": "json", "schema": {"const": None}, "extract": "{.*}", "reference": "gold"},
        {"type": "python", "source": "def grade(sample, item): return 1"},
        {"type": "exact", "ignoreCase": True},
    ],
)
def test_a_grader_is_stored_as_written(fields):
    assert Grader.model_validate({"name": "g"} | fields).wire() == {"name": "g"} | fields
