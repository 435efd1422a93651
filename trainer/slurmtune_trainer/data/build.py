"""Tokenises the spooled rows into the cache, and refuses data of which too little is usable."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from slurmtune_api.recipe import Data, Recipe
from slurmtune_api.results import DataSummary
from slurmtune_trainer.data.conversation import Conversation, UnusableRowError
from slurmtune_trainer.data.holdout import PromptKeys, choose_holdout, holdout_size, prompt_keys
from slurmtune_trainer.data.spool import Spool
from slurmtune_trainer.data.store import Contents, Row, Tokens, write_rows
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.files import publishing

log = logging.getLogger(__name__)
_LOGGED_ROWS = 100


def tokenise(spool: Spool, recipe: Recipe, model: Path, folder: Path) -> Tokens:
    if not folder.exists():
        with publishing(folder) as draft:
            draft.mkdir()
            _build(spool, recipe, model, draft)
    tokens = Tokens(folder)
    for cause, count in tokens.contents.skipped.items():
        log.warning("Skipped %d rows, the first at %s: %s", count, tokens.contents.first_skipped[cause], cause)
    _check_enough(tokens.contents, recipe.data)
    return tokens


def _build(spool: Spool, recipe: Recipe, model: Path, folder: Path) -> None:
    # Imported here, since tokens that are cached need no Transformers.
    from slurmtune_trainer.data.encode import Encoder
    from slurmtune_trainer.data.template import training_template

    template = training_template(model, recipe, spool.has_tools)
    encoder = Encoder(template)
    tally = _Tally(recipe.data.max_length)
    write_rows(folder, tally.usable_rows(spool, encoder.encode))

    holdout = choose_holdout(tally.keys, holdout_size(recipe.data.holdout_rows, len(tally.keys)))
    held = set(holdout)
    sizes = [size for row, size in enumerate(tally.sizes) if row not in held]
    summary = DataSummary(
        rows=len(tally.keys) + tally.skipped.total(),
        train_rows=len(sizes),
        holdout_rows=len(holdout),
        skipped_rows=tally.skipped.total(),
        tokens=sum(tokens for tokens, _ in sizes),
        supervised_tokens=sum(trained for _, trained in sizes),
    )
    contents = Contents(
        summary=summary,
        holdout=holdout,
        longest=tally.longest_kept,
        largest_token=tally.largest_token,
        skipped={tally.explained(cause): count for cause, count in tally.skipped.most_common()},
        first_skipped={tally.explained(cause): place for cause, place in tally.first_skipped.items()},
        call_syntax=template.call_syntax,
        stop_token=encoder.stop_token,
    )
    _check_enough(contents, recipe.data)
    template.tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "contents.json").write_text(contents.model_dump_json(), encoding="utf-8")


class _Tally:
    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._too_long = f"it is longer than data.maxLength, {max_length} tokens"
        self._longest = self.longest_kept = self.largest_token = 0
        self.keys: list[PromptKeys] = []
        self.sizes: list[tuple[int, int]] = []
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}

    def usable_rows(self, spool: Spool, encode: Callable[[Conversation], Row]) -> Iterator[Row]:
        for place, conversation in spool:
            try:
                row = encode(conversation)
                lengths = [len(sequence.tokens) for sequence in row.sequences]
                self._longest = max(self._longest, *lengths)
                if max(lengths) > self._max_length:
                    raise UnusableRowError(self._too_long)
            except UnusableRowError as cause:
                self.skipped[str(cause)] += 1
                self.first_skipped.setdefault(str(cause), place)
                if self.skipped.total() <= _LOGGED_ROWS:
                    log.info("Skipping %s: %s", place, cause)
                continue
            self.keys.append(prompt_keys(conversation))
            self.longest_kept = max(self.longest_kept, *lengths)
            self.largest_token = max(self.largest_token, *(max(sequence.tokens) for sequence in row.sequences))
            self.sizes.append((sum(lengths), sum(sum(sequence.trained) for sequence in row.sequences)))
            yield row

    def explained(self, cause: str) -> str:
        return f"{cause} (the longest row needs {self._longest})" if cause == self._too_long else cause


def _check_enough(contents: Contents, data: Data) -> None:
    summary = contents.summary
    nothing_usable = summary.skipped_rows == summary.rows
    if nothing_usable or summary.skipped_rows > data.max_skipped * summary.rows:
        cause = max(contents.skipped, key=contents.skipped.__getitem__)
        raise InputError(
            "NoTrainableTokens" if nothing_usable else "TooManySkippedRows",
            f"{cause}. {summary.skipped_rows} of {summary.rows} rows cannot be used, {contents.skipped[cause]} for "
            f"this cause. Fix that{'' if nothing_usable else ', or raise data.maxSkipped to train without them'}.",
            location=contents.first_skipped[cause],
        )
    if not summary.train_rows:
        raise InputError(
            "NoTrainableTokens", f"data.holdoutRows keeps all {summary.holdout_rows} rows out of training. Lower it."
        )
