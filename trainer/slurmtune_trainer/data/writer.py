"""Tokenises rows into a new folder of the cache."""

import hashlib
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.blocks import blocks_of
from slurmtune_trainer.data.conversation import Document, Example, TooLongError, UnusableRowError
from slurmtune_trainer.data.encode import Encoder, trained_throughout
from slurmtune_trainer.data.holdout import PromptKeys, prompt_keys
from slurmtune_trainer.data.spool import Spool
from slurmtune_trainer.data.store import CONTENTS_FILE, ORDER_FILE, Contents, Row, write_rows
from slurmtune_trainer.data.tally import Tally, check_enough
from slurmtune_trainer.data.template import training_template
from slurmtune_trainer.origin import Origin


class Writer:
    def __init__(self, folder: Path, recipe: Recipe, origin: Origin, has_tools: bool, scoring_only: bool) -> None:
        folder.mkdir()
        self._folder, self._recipe, self._scoring_only = folder, recipe, scoring_only
        self._template = training_template(origin, recipe, has_tools or recipe.task == "pretrain")
        self._encoder, self._tally = Encoder(self._template), Tally(recipe)

    def write_examples(self, spool: Spool) -> None:
        def rows() -> Iterator[Row]:
            for source, place, example in spool:
                self._tally.read += 1
                try:
                    row = self._encode(example)
                except TooLongError as cause:
                    self._tally.skip_too_long(place, cause.at_least, is_exact=False)
                    continue
                except UnusableRowError as cause:
                    self._tally.skip(place, str(cause))
                    continue
                if self._tally.keeps(source, place, row, prompt_keys(example)):
                    yield row

        write_rows(self._folder, rows())

    def _encode(self, example: Example) -> Row:
        if not (self._scoring_only and isinstance(example, Document)):
            return self._encoder.encode(example, self._recipe.data.max_length)
        # Text of any length can be scored. Parts overlap by a token, as a part's first is not predicted.
        tokens, length = self._encoder.as_text(example), self._recipe.data.max_length
        return Row([trained_throughout(tokens[at : at + length]) for at in range(0, len(tokens) - 1, length - 1)])

    def write_blocks(self, most: int | None) -> str:
        """Returns their digest."""
        content = hashlib.sha256()

        def rows() -> Iterator[Row]:
            for source, block in blocks_of(self._recipe, most, self._encoder.as_text, self._tally):
                key = hashlib.sha256(array("i", block)).digest()[:8]
                content.update(bytes([source]) + key)
                if self._tally.keeps(source, "", row := Row([trained_throughout(block)]), PromptKeys(key, key)):
                    yield row

        write_rows(self._folder, rows())
        return content.hexdigest()

    def finish(self, digest: str) -> None:
        tally, tokenizer = self._tally, self._template.tokenizer
        train_rows, holdout, summary = tally.divide(self._scoring_only)
        skipped, first_skipped = tally.causes()
        stop_token = str(tokenizer.eos_token) if self._recipe.task == "pretrain" else self._encoder.stop_token
        contents = Contents(
            digest=digest,
            summary=summary,
            read=tally.read,
            holdout=holdout,
            longest=tally.longest,
            longest_answer=tally.longest_answer,
            largest_token=tally.largest_token,
            skipped=skipped,
            first_skipped=first_skipped,
            call_syntax=self._template.call_syntax,
            stop_token=stop_token,
            stop_token_id=tokenizer.get_vocab()[stop_token],
        )
        check_enough(contents, self._recipe.data, self._scoring_only)
        tokenizer.save_pretrained(self._folder / "tokenizer")
        numpy.save(self._folder / ORDER_FILE, train_rows)
        (self._folder / CONTENTS_FILE).write_text(contents.model_dump_json(), encoding="utf-8")
