import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmtune_trainer.metrics.answer_metrics import (
    confusion,
    exact_match,
    json_fields,
    kind_of,
    macro_f1,
    majority,
    valid_json,
)

pick = random.Random(0)
KINDS = {
    "four labels in twenty rows": (["billing"] * 13 + ["bug"] * 5 + ["refund", "other "], "labels"),
    "77 intents in 200 rows": ([f"intent_{pick.randrange(77)}" for _ in range(200)], "labels"),
    "stars": ([str(pick.randint(1, 5)) for _ in range(30)], "labels"),
    "Chinese labels": (["正面", "负面"] * 4, "labels"),
    "sums": ([str(pick.randint(1, 40) + pick.randint(1, 40)) for _ in range(200)], "short"),
    "names, one of them common": (["unknown"] * 9 + [f"Person {number}" for number in range(11)], "short"),
    "objects": (['{"label": "a"}', ' {"label": "b"}\n'] * 4, "json"),
    "objects, one broken": ([json.dumps({"n": number}) for number in range(9)] + ["{"], "json"),
    "citations": ([f"[{number}] Smith" for number in range(9)], "short"),
    "essays": ([f"{number}: " + "It goes on. " * 20 for number in range(9)], "long"),
    "nothing": ([], "long"),
}


@pytest.mark.parametrize(("references", "kind"), KINDS.values(), ids=KINDS)
def test_the_references_say_what_kind_of_answer_is_wanted(references, kind):
    assert kind_of(references) == kind


def test_exact_match_forgives_only_spaces_at_the_ends():
    answers = [" a b\n", "A b", "a  b", "a b."]
    assert [exact_match(answer, "a b ") for answer in answers] == [True, False, False, False]


@pytest.mark.parametrize("answer", ["", "```json\n{}\n```", "{'a': 1}", '{"a": NaN}', "{} Done.", "[" * 10**5], ids=len)
def test_json_is_not_repaired(answer):
    assert (valid_json(answer), json_fields(answer, '{"a": 1}')) == (False, 0)


@pytest.mark.parametrize(
    ("answer", "reference", "share"),
    [
        ({"b": 2.0, "a": 1, "spare": 0}, {"a": 1, "b": 2}, 1),
        ({"a": True, "b": "2", "c": [1]}, {"a": 1, "b": 2, "c": [True]}, 0),
        ({"a": 1}, {"a": 1, "b": None}, 0.5),
        ({"to": {"city": "Oslo", "zip": 2}, "n": [1, 2]}, {"to": {"city": "Oslo", "zip": 1}, "n": [1, 2]}, 2 / 3),
        ([{"a": 1}], {"a": 1}, 0),
        ([{"a": 1, "b": 0}, {"a": 2}], [{"a": 1, "b": 2}], 0.25),
        ([1], [], 0),
        ({"a": 1}, {}, 0),
        ({"a": 1}, 7, None),
    ],
)
def test_fields_are_counted(answer, reference, share):
    assert json_fields(json.dumps(answer), json.dumps(reference)) == share


def test_label_metrics_equal_a_count_by_hand():
    references, answers = ["a", "a", "a ", "b", "b", "c"], ["a", " a", "b", "b", "B", "a"]
    assert confusion(references, answers) == {"a": {"a": 2, "b": 1}, "b": {"b": 1, None: 1}, "c": {"a": 1}}
    assert macro_f1(references, answers) == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    assert majority(references) == 0.5


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_the_matrix_agrees_with_exact_match_and_f1(pairs):
    references, answers = zip(*pairs, strict=True)
    matrix, scores = confusion(references, answers), []
    assert sum(row.get(label, 0) for label, row in matrix.items()) == sum(map(exact_match, answers, references))
    for label, row in matrix.items():
        hits = row.get(label, 0)
        recall, precision = hits / sum(row.values()), hits and hits / sum(r.get(label, 0) for r in matrix.values())
        scores.append(hits and 2 * precision * recall / (precision + recall))
    assert macro_f1(references, answers) == pytest.approx(sum(scores) / len(scores))
