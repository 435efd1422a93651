"""Metrics of generated answers that need no setting. The references say which of them apply."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

from slurmtune_trainer.metrics.tool_calls import parse_json

Kind = Literal["labels", "json", "short", "long"]
_MOST_LABELS = 150
_MOST_NUMERIC_LABELS = 20  # the results of sums repeat too, and are no classes
_SHORT_BYTES = 120  # bytes, since a Chinese character says as much as several letters
_NEARLY_ALL = 0.8


def kind_of(references: Sequence[str]) -> Kind:
    texts = [reference.strip() for reference in references]
    if not texts:
        return "long"
    if fmean(map(is_json_structure, texts)) >= _NEARLY_ALL:
        return "json"
    if fmean(map(is_short, texts)) < _NEARLY_ALL:
        return "long"
    counts = Counter(texts)
    most = _MOST_NUMERIC_LABELS if all(text.lstrip("-").isdecimal() for text in counts) else _MOST_LABELS
    # Good-Turing: the share of references that occur once estimates how often another row would bring a new one.
    novelty = sum(count == 1 for count in counts.values()) / len(texts)
    return "labels" if len(counts) <= most and novelty <= 1 / 3 else "short"


def is_short(text: str) -> bool:
    return len(text.strip().encode(errors="replace")) <= _SHORT_BYTES


def is_json_structure(text: str) -> bool:
    """An object or a list. A bare number is JSON too, but nobody means that."""
    return text.lstrip().startswith(("{", "[")) and valid_json(text)


def exact_match(answer: str, reference: str) -> bool:
    return answer.strip() == reference.strip()


def valid_json(answer: str) -> bool:
    """As a program would receive it: a code fence or a remark makes it invalid."""
    try:
        parse_json(answer.strip())
    except ValueError:
        return False
    return True


def json_fields(answer: str, reference: str) -> float | None:
    """The share of the reference's fields that the answer has right. None where the reference is no JSON."""
    if not is_json_structure(reference):
        return None
    if not valid_json(answer):
        return 0.0
    given, wanted = parse_json(answer.strip()), parse_json(reference.strip())
    if isinstance(wanted, list) and wanted and isinstance(given, list):
        # Items are compared by position. Spare ones count as wrong, or listing everything would be right.
        shares = [fmean(_fields(*pair)) for pair in zip(given, wanted, strict=False)]
        return sum(shares) / max(len(given), len(wanted))
    return fmean(_fields(given, wanted))


def _fields(given: Any, wanted: Any, present: bool = True) -> Iterator[bool]:
    """Whether each field is right. Those of a nested object count one by one, and a list is one value."""
    if isinstance(wanted, dict) and wanted:
        fields = given if isinstance(given, dict) else {}
        for name, value in wanted.items():
            yield from _fields(fields.get(name), value, name in fields)
    else:
        yield present and _equal(given, wanted)


def _equal(given: Any, wanted: Any) -> bool:
    """2 and 2.0 are one number in JSON, while 1 and true are not."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_equal(given[name], wanted[name]) for name in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_equal, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def labels_of(references: Sequence[str]) -> list[str]:
    """The commonest first."""
    counts = Counter(reference.strip() for reference in references)
    return sorted(counts, key=lambda label: (-counts[label], label))


def label_of(answer: str, labels: Collection[str]) -> str | None:
    """None for an answer that is no label. It is as strict as exact match, so that the two agree."""
    return answer.strip() if answer.strip() in labels else None


def confusion(references: Sequence[str], answers: Sequence[str]) -> dict[str, dict[str | None, int]]:
    """For each label, the commonest first, how often each label was answered. None counts the other answers."""
    matrix: dict[str, Counter[str | None]] = {label: Counter() for label in labels_of(references)}
    for reference, answer in zip(references, answers, strict=True):
        matrix[reference.strip()][label_of(answer, matrix)] += 1
    return {label: dict(row) for label, row in matrix.items()}


def macro_f1(references: Sequence[str], answers: Sequence[str]) -> float:
    """The mean F1 over the references' labels. An answer that is no label only lowers a recall."""
    wanted, given = [text.strip() for text in references], [text.strip() for text in answers]
    hits = Counter(label for label, answer in zip(wanted, given, strict=True) if label == answer)
    answered = Counter(given)
    return fmean(2 * hits[label] / (count + answered[label]) for label, count in Counter(wanted).items())


def majority(references: Sequence[str]) -> float:
    """The exact match of a model that always gives the commonest reference."""
    return max(Counter(reference.strip() for reference in references).values()) / len(references)
