"""Fields that mark an answer as bad, such as KTO's `label: false`, however the name and the value are spelled."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from slurmtune_trainer.data.formats.values import words_of

_FILLERS = {"is", "was", "has", "answer", "response", "user", "human", "final", "overall", "sample", "loss", "tag"}
_VERDICTS = {"label", "kto", "correct", "desirable", "good", "helpful", "valid", "verified", "accepted", "approved"}
_VERDICTS |= {"passed", "success", "resolved", "preferred", "chosen", "liked", "thumbs", "thumbs up", "feedback"}
_VERDICTS |= {"verdict", "train", "keep", "kto label", "preference"}
_RATINGS = {"score", "rating", "reward", "quality", "grade", "vote", "weight", "correctness", "helpfulness"}
_OBJECTIONS = {"bad", "wrong", "incorrect", "invalid", "undesirable", "rejected", "flagged", "deleted", "disliked"}
_OBJECTIONS |= {"thumbs down", "hallucinated", "skip", "exclude", "excluded", "masked"}
_BAD = {"false", "bad", "wrong", "incorrect", "rejected", "undesirable", "dislike", "down", "thumbs down", "👎"}
_BAD |= {"fail", "failed", "unhelpful", "poor"}

# These are classes and grades as often as verdicts. They are verdicts only in a column that holds no other value.
_NO, _YES = frozenset({"0", "-1", "no", "negative"}), frozenset({"1", "yes", "positive"})
TWO_VALUED = _NO | _YES


def spelling(value: Any) -> str:
    """One spelling for 0, 0.0 and "0", and one for False and "FALSE"."""
    text = str(value)[:40].strip().lower().replace("_", " ") if isinstance(value, str | int | float) else ""
    with suppress(ValueError):
        return f"{float(text) + 0:g}"
    return text


@lru_cache(1024)
def _subject(name: str) -> str:
    words = words_of(name)
    if words[-1:] in (["answer"], ["response"]) and words[0] != "is":  # correct_answer is an answer itself
        return ""
    return " ".join(word for word in words if word not in _FILLERS)


def is_mark(name: str) -> bool:
    subject = _subject(name)
    return subject in _VERDICTS or subject in _RATINGS or subject in _OBJECTIONS


def is_rating(name: str) -> bool:
    return _subject(name) in _RATINGS


def says_bad(name: str, value: Any) -> bool:
    if _subject(name) in _OBJECTIONS:
        return spelling(value) == "true"
    return is_mark(name) and spelling(value) in (("0", "false") if _subject(name) == "weight" else _BAD)


def may_say_bad(name: str, value: Any) -> bool:
    return is_mark(name) and spelling(value) in (_YES if _subject(name) in _OBJECTIONS else _NO)
