"""Tokenises rows into a new folder of the cache."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy

from slurmtune_api.base import digest
from slurmtune_api.recipe import Recipe
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data import store
from slurmtune_trainer.data.examples import Document, Example, TooLongError, UnusableRowError
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.findings import Findings, warnings_of
from slurmtune_trainer.data.store import DataInfo, Row, write_rows
from slurmtune_trainer.data.tokenize.blocks import blocks_of
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder, train_on_all
from slurmtune_trainer.data.tokenize.holdout import PromptKeys, prompt_keys
from slurmtune_trainer.data.tokenize.prompt_encoder import PromptEncoder
from slurmtune_trainer.data.tokenize.row_counter import RowCounter, check_enough
from slurmtune_trainer.data.tokenize.spool import Spool
from slurmtune_trainer.hub.model_files import ModelFiles

_SHOWN_CHARACTERS = 6000


class DataWriter:
    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        kind: RowKind,
        files: ModelFiles,
        has_tools: bool,
        has_thinking: bool,
        scoring_only: bool,
        prompting: Prompting | None,
    ) -> None:
        folder.mkdir()
        self._folder, self._recipe, self._kind, self._scoring_only = folder, recipe, kind, scoring_only
        self._template = training_template(files, recipe, has_tools or kind == "blocks", has_thinking)
        self._has_thinking = has_thinking
        self._encoder = Encoder(self._template, reasoning=recipe.data.reasoning)
        self._prompt_encoder = prompting and PromptEncoder(
            self._encoder, self._template.tokenizer, recipe.data.max_length, prompting.context
        )
        self._skipped_file = (folder / store.SKIPPED_FILE).open("w", encoding="utf-8")
        self._counter = RowCounter(recipe, kind, self._skipped_file)
        self._first_row = ""
        vocabulary = self._template.tokenizer.get_vocab() if files.add_tokens else {}
        self._unseen = {vocabulary[token]: index for index, token in enumerate(files.add_tokens)}

    def close(self) -> None:
        self._skipped_file.close()

    def write_examples(self, spool: Spool, key: str) -> None:
        offsets = array("q")

        def rows() -> Iterator[tuple[Row, bytes]]:
            for offset, (source, location, example, item) in spool:
                if isinstance(example, str):
                    self._skip_unread(location, example)
                    continue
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
                    offsets.append(offset)
                    yield row, item

        self._write(rows())
        corrections = self._encoder.corrections
        contents = self._finish(digest([key, corrections]) if corrections else key, spool.findings)
        with (self._folder / store.ITEMS_FILE).open("wb") as file:
            file.writelines(spool.at(offsets[row]).item for row in contents.holdout)

    def _skip_unread(self, location: str, cause: str) -> None:
        self._counter.read += 1
        self._counter.skip(location, cause)

    def _encode(self, example: Example) -> Row:
        if not (self._scoring_only and isinstance(example, Document)):
            if self._prompt_encoder:
                return self._prompt_encoder.encode(example)
            return self._encoder.encode(example, self._recipe.data.max_length)
        # Text of any length can be scored. Parts overlap by a token, as a part's first is not predicted.
        tokens, length = self._encoder.as_text(example), self._recipe.data.max_length
        return Row([train_on_all(tokens[at : at + length]) for at in range(0, len(tokens) - 1, length - 1)])

    def write_blocks(self, limit: int | None, key_of: Callable[[str], str]) -> None:
        """`key_of` makes the data's part of the fingerprint from a digest of the blocks."""
        content = hashlib.sha256()
        findings = [Findings(dataset, self._skip_unread) for dataset in self._recipe.datasets]

        def rows() -> Iterator[tuple[Row, bytes]]:
            for source, block in blocks_of(self._recipe, limit, self._encoder.as_text, self._counter, findings):
                key = hashlib.sha256(array("i", block)).digest()[:8]
                content.update(bytes([source]) + key)
                if self._counter.add_row(source, "", row := Row([train_on_all(block)]), PromptKeys(key, key)):
                    yield row, b""

        self._write(rows())
        self._finish(key_of(content.hexdigest()), findings)

    def _write(self, rows: Iterator[tuple[Row, bytes]]) -> None:
        first = list(islice(rows, 1))
        self._first_row = "".join(_cut(store.as_the_model_sees_it(row, self._template.tokenizer)) for row, _ in first)
        noted = ((self._noting_new_tokens(row), item) for row, item in chain(first, rows))
        write_rows(self._folder, noted, with_prompts=bool(self._prompt_encoder))

    def _noting_new_tokens(self, row: Row) -> Row:
        for tokens in (row.prompt, *(one.tokens for one in row.sequences + row.rejected)) if self._unseen else ():
            for token in self._unseen.keys() & tokens:
                del self._unseen[token]
        return row

    def _unseen_warnings(self) -> list[str]:
        if not self._unseen:
            return []
        first = f"model.addTokens[{min(self._unseen.values())}]"
        return [f"No row has {len(self._unseen)} of the new tokens, such as {first}, so those are not learned."]

    def _finish(self, key: str, findings: list[Findings]) -> DataInfo:
        counter, tokenizer = self._counter, self._template.tokenizer
        train_rows, holdout, summary = counter.split(self._scoring_only)
        skipped, first_skipped = counter.causes()
        stop_token = str(tokenizer.eos_token) if self._kind == "blocks" else self._encoder.stop_token
        of_prompts = self._prompt_encoder.warnings() if self._prompt_encoder else []
        contents = DataInfo(
            digest=key,
            summary=summary.model_copy(update={"formats": [found.format for found in findings]}),
            warnings=warnings_of(findings) + self._encoder.warnings() + of_prompts + self._unseen_warnings(),
            has_thinking=self._has_thinking,
            first_row=self._first_row,
            read=counter.read,
            holdout=holdout,
            longest=counter.longest,
            longest_answer=counter.longest_answer,
            longest_prompt=counter.longest_prompt,
            largest_token=counter.largest_token,
            skipped=skipped,
            first_skipped=first_skipped,
            call_syntax=self._template.call_syntax,
            stop_token=stop_token,
            stop_token_id=tokenizer.get_vocab()[stop_token],
        )
        check_enough(contents, self._recipe.data, self._scoring_only)
        tokenizer.save_pretrained(self._folder / "tokenizer")
        numpy.save(self._folder / store.ORDER_FILE, train_rows)
        numpy.save(self._folder / store.PROMPT_KEYS_FILE, counter.prompt_keys())
        (self._folder / store.CONTENTS_FILE).write_text(contents.model_dump_json(), encoding="utf-8")
        return contents


def _cut(text: str) -> str:
    """Keeps both ends, since the answer comes last."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}\n(...)\n{text[-half:]}"
