"""Counts the rows that are kept and skipped on their way to disk, and refuses data of which too little is usable."""

import json
import logging
import math
from array import array
from collections import Counter
from typing import IO

import numpy
from numpy.typing import NDArray

from slurmtune_api.recipe import Data, Recipe
from slurmtune_api.results import DataSummary
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.store import DataInfo, Row
from slurmtune_trainer.data.tokenize.holdout import PromptKeys, Rows, choose_holdout, holdout_size, mix_sources

log = logging.getLogger(__name__)
_LOGGED_ROWS = 100


class RowCounter:
    def __init__(self, recipe: Recipe, kind: RowKind, skipped_file: IO[str]) -> None:
        self._recipe, self._kind, self._skipped_file = recipe, kind, skipped_file
        self._too_long = f"it is longer than data.maxLength, {recipe.data.max_length} tokens"
        self.read = self._longest_seen = self.longest = self.longest_answer = self.longest_prompt = (
            self.largest_token
        ) = 0
        self._longest_is_exact = True
        self._first_questions, self._all_questions = array("Q"), array("Q")
        self._sources, self._tokens, self._trained = array("i"), array("i"), array("i")
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, str] = {}

    def add_row(self, source: int, location: str, row: Row, keys: PromptKeys) -> bool:
        sequences = row.sequences + row.rejected
        all_tokens = [row.prompt, *(sequence.tokens for sequence in sequences)]
        longest = max(map(len, all_tokens))
        if longest > self._recipe.data.max_length:
            self.skip_too_long(location, longest)
            return False
        self.longest = max(self.longest, longest)
        self.longest_prompt = max(self.longest_prompt, len(row.prompt))
        self.longest_answer = max([self.longest_answer, *(sum(sequence.trained) for sequence in sequences)])
        self.largest_token = max(self.largest_token, *(max(tokens, default=0) for tokens in all_tokens))
        learned = [] if row.prompt else sequences if self._kind == "pairs" else row.sequences
        self._first_questions.append(int.from_bytes(keys.first_question))
        self._all_questions.append(int.from_bytes(keys.all_questions))
        self._sources.append(source)
        self._tokens.append(len(row.prompt) + sum(len(sequence.tokens) for sequence in learned))
        self._trained.append(sum(sum(sequence.trained) for sequence in learned))
        return True

    def skip(self, location: str, cause: str, detail: str = "") -> None:
        print(json.dumps({"location": location, "cause": cause + detail}), file=self._skipped_file)
        self._skipped[cause] += 1
        self._first_skipped.setdefault(cause, location)
        if self._skipped.total() <= _LOGGED_ROWS:
            log.info("Skipping %s: %s", location, cause)

    def skip_too_long(self, location: str, tokens: int, *, is_exact: bool = True) -> None:
        self._longest_seen = max(self._longest_seen, tokens)
        self._longest_is_exact &= is_exact
        self.skip(location, self._too_long, f" (it has {'' if is_exact else 'at least '}{tokens})")

    def prompt_keys(self) -> NDArray[numpy.uint64]:
        return numpy.array(self._all_questions, numpy.uint64)

    def causes(self) -> tuple[dict[str, int], dict[str, str]]:
        """The number of rows skipped for each cause, and the location of the first."""
        counts = {self._explained(cause): count for cause, count in self._skipped.most_common()}
        return counts, {self._explained(cause): location for cause, location in self._first_skipped.items()}

    def _explained(self, cause: str) -> str:
        needs = f"{'' if self._longest_is_exact else 'at least '}{self._longest_seen}"
        return f"{cause} (the longest row needs {needs})" if cause == self._too_long else cause

    def split(self, scoring_only: bool) -> tuple[Rows, list[int], DataSummary]:
        """The training rows of one epoch, the held-out rows, and a summary of both."""
        count, datasets = len(self._sources), self._recipe.datasets
        size = count if scoring_only else holdout_size(self._recipe.data.holdout_rows, count)
        holdout = choose_holdout(numpy.array(self._first_questions, numpy.uint64), self.prompt_keys(), size)
        train = numpy.delete(numpy.arange(count), holdout)
        if len(train):
            sources = numpy.array(self._sources)[train]
            train = mix_sources(datasets, [train[sources == source] for source in range(len(datasets))])
        counted = holdout if scoring_only else train
        summary = DataSummary(
            rows=count + self._skipped.total(),
            train_rows=len(train),
            holdout_rows=len(holdout),
            skipped_rows=self._skipped.total(),
            tokens=int(numpy.array(self._tokens)[counted].sum()),
            supervised_tokens=int(numpy.array(self._trained)[counted].sum()),
        )
        return train, holdout, summary


def check_enough(contents: DataInfo, data: Data, scoring_only: bool) -> None:
    summary = contents.summary
    nothing_usable = summary.skipped_rows == contents.read
    if nothing_usable or summary.skipped_rows > data.max_skipped * contents.read:
        cause = max(contents.skipped, key=contents.skipped.__getitem__)
        share = math.ceil(100 * summary.skipped_rows / contents.read + 1e-9) / 100
        go_on = f", or raise data.maxSkipped to go on without them: `data: {{maxSkipped: {min(share, 1):g}}}`"
        raise InputError(
            "NoTrainableTokens" if nothing_usable else "TooManySkippedRows",
            f"{cause}. {summary.skipped_rows} of {contents.read} rows cannot be used, {contents.skipped[cause]} for "
            f"this cause. Fix that{'' if nothing_usable else go_on}.",
            location=contents.first_skipped[cause],
        )
    if not (summary.train_rows or scoring_only):
        raise InputError(
            "NoTrainableTokens", f"data.holdoutRows keeps all {summary.holdout_rows} rows out of training. Lower it."
        )
