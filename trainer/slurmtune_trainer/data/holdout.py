"""Which rows are kept for scoring. No seed enters, so runs on the same data are scored on the same rows."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from slurmtune_trainer.data.conversation import Document, Example, Pair


class PromptKeys(NamedTuple):
    """Digests that ignore spacing, letter case and tools."""

    opening: bytes
    all_questions: bytes


def prompt_keys(example: Example) -> PromptKeys:
    if isinstance(example, Document):
        return PromptKeys(_key(example.text), _key(example.text))
    messages = example.prompt + example.chosen if isinstance(example, Pair) else example.messages
    questions = [turn["content"] for turn in messages if turn["role"] == "user"] or [messages[0]["content"]]
    return PromptKeys(_key(questions[0]), _key(" ".join(questions)))


def _key(text: str) -> bytes:
    return hashlib.sha256(" ".join(text.casefold().split()).encode()).digest()[:8]


def holdout_size(setting: int | str | None, rows: int) -> int:
    if setting is None:
        return min(max(round(rows * 0.02), 20), 1000, rows // 5)
    return setting if isinstance(setting, int) else round(rows * float(setting.removesuffix("%")) / 100)


def choose_holdout(keys: Sequence[PromptKeys], size: int) -> list[int]:
    """Up to `size` rows, in an order as good as random.

    Rows that open alike stay together, since one may continue another. Where most open alike, as with a
    greeting, that would leave nothing to score on, and whole conversations are compared.
    """
    held = _whole_groups([key.opening for key in keys], size)
    return held if 2 * len(held) >= size else _whole_groups([key.all_questions for key in keys], size)


def _whole_groups(keys: Sequence[bytes], size: int) -> list[int]:
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    held: list[int] = []
    for key in sorted(groups):
        if len(held) + len(groups[key]) <= size:
            held += groups[key]
    return held
