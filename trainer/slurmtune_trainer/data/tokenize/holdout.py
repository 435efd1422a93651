"""The validation split and the mix of sources. Neither takes a seed, so runs on the same data score the same rows."""

import hashlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Document, Example, Pair

log = logging.getLogger(__name__)
Rows = NDArray[numpy.int_]
Keys = NDArray[numpy.uint64]


class PromptKeys(NamedTuple):
    """Digests that ignore spacing, letter case and tools."""

    first_question: bytes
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


def choose_holdout(first_questions: Keys, all_questions: Keys, size: int) -> list[int]:
    """Up to `size` rows, in pseudo-random order.

    Rows with the same first user message stay together, since one may continue another. If most share it, as with a
    greeting, that would leave nothing to hold out, so rows are grouped by all their user messages.
    """
    held = _whole_groups(first_questions, size)
    return held if 2 * len(held) >= size else _whole_groups(all_questions, size)


def _whole_groups(keys: Keys, size: int) -> list[int]:
    order = keys.argsort(kind="stable")
    _, starts, counts = numpy.unique(keys[order], return_index=True, return_counts=True)
    held: list[int] = []
    for start, count in zip(starts, counts, strict=True):
        if len(held) + count <= size:
            held += order[start : start + count].tolist()
    return held


def mix_sources(datasets: Sequence[Dataset], rows_by_source: Sequence[Rows]) -> Rows:
    """Sources without a share are used whole, and set the scale. If all have one, the epoch keeps its size."""
    shared = sum(dataset.share or 0 for dataset in datasets)
    whole = [len(rows) for dataset, rows in zip(datasets, rows_by_source, strict=True) if not dataset.share]
    total = sum(whole) / (1 - shared) if whole else sum(map(len, rows_by_source)) / shared
    parts = []
    for number, (dataset, rows) in enumerate(zip(datasets, rows_by_source, strict=True)):
        if dataset.share:
            if not len(rows):
                raise InputError("NoTrainableTokens", f"datasets[{number}] has a share, and no row left to train on.")
            wanted = max(1, round(total * dataset.share))
            log.info("datasets[%d] has %d training rows, and its share is %d an epoch", number, len(rows), wanted)
            # Every row once before any repeats. The seed is fixed, so runs share the result.
            rows = numpy.sort(numpy.resize(numpy.random.RandomState(0).permutation(rows), wanted))
        parts.append(rows)
    return numpy.concatenate(parts)
