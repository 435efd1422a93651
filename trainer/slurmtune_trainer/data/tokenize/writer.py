"""Tokenises rows into a new folder of the cache."""

import hashlib
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.examples import Document, Example, TooLongError, UnusableRowError
from slurmtune_trainer.data.store import CONTENTS_FILE, ORDER_FILE, DataInfo, Row, write_rows
from slurmtune_trainer.data.tokenize.blocks import blocks_of
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder, train_on_all
from slurmtune_trainer.data.tokenize.holdout import PromptKeys, prompt_keys
from slurmtune_trainer.data.tokenize.row_counter import RowCounter, check_enough
from slurmtune_trainer.data.tokenize.spool import Spool
from slurmtune_trainer.hub.model_files import ModelFiles


class DataWriter:
    def __init__(
        self, folder: Path, recipe: Recipe, kind: RowKind, files: ModelFiles, has_tools: bool, scoring_only: bool
    ) -> None:
        folder.mkdir()
        self._folder, self._recipe, self._kind, self._scoring_only = folder, recipe, kind, scoring_only
        self._template = training_template(files, recipe, has_tools or kind == "blocks")
        self._encoder, self._counter = Encoder(self._template), RowCounter(recipe, kind)

    def write_examples(self, spool: Spool) -> None:
        def rows() -> Iterator[Row]:
            for source, location, example in spool:
                self._counter.read += 1
                try:
                    row = self._encode(example)
                except TooLongError as cause:
                    self._counter.skip_too_long(location, cause.at_least, is_exact=False)
                    continue
                except UnusableRowError as cause:
                    self._counter.skip(location, str(cause))
                    continue
                if self._counter.add_row(source, location, row, prompt_keys(example)):
                    yield row

        write_rows(self._folder, rows())

    def _encode(self, example: Example) -> Row:
        if not (self._scoring_only and isinstance(example, Document)):
            return self._encoder.encode(example, self._recipe.data.max_length)
        # Text of any length can be scored. Parts overlap by a token, as a part's first is not predicted.
        tokens, length = self._encoder.as_text(example), self._recipe.data.max_length
        return Row([train_on_all(tokens[at : at + length]) for at in range(0, len(tokens) - 1, length - 1)])

    def write_blocks(self, limit: int | None) -> str:
        """Returns their digest."""
        content = hashlib.sha256()

        def rows() -> Iterator[Row]:
            for source, block in blocks_of(self._recipe, limit, self._encoder.as_text, self._counter):
                key = hashlib.sha256(array("i", block)).digest()[:8]
                content.update(bytes([source]) + key)
                if self._counter.add_row(source, "", row := Row([train_on_all(block)]), PromptKeys(key, key)):
                    yield row

        write_rows(self._folder, rows())
        return content.hexdigest()

    def finish(self, digest: str) -> None:
        counter, tokenizer = self._counter, self._template.tokenizer
        train_rows, holdout, summary = counter.split(self._scoring_only)
        skipped, first_skipped = counter.causes()
        stop_token = str(tokenizer.eos_token) if self._kind == "blocks" else self._encoder.stop_token
        contents = DataInfo(
            digest=digest,
            summary=summary,
            read=counter.read,
            holdout=holdout,
            longest=counter.longest,
            longest_answer=counter.longest_answer,
            largest_token=counter.largest_token,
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
