"""Tokenises the prompts of a prediction into a new folder of the cache. A row that cannot be asked keeps its place."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy

from slurmtune_api.recipe import Recipe
from slurmtune_api.results import DataSummary
from slurmtune_trainer.data.examples import Document, TooLongError, UnusableRowError
from slurmtune_trainer.data.prompt_store import FIELDS_FILE, Prompt, PromptsInfo, write_prompts
from slurmtune_trainer.data.store import CONTENTS_FILE
from slurmtune_trainer.data.tokenize.chat_template import training_template
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.data.tokenize.lengths import check_length
from slurmtune_trainer.data.tokenize.question_spool import Question, QuestionSpool
from slurmtune_trainer.hub.model_files import ModelFiles

_MOST_CAUSES = 16  # a template's refusal may differ for every row


class PromptWriter:
    def __init__(self, recipe: Recipe, files: ModelFiles, positions: int | None, has_tools: bool) -> None:
        self._template = training_template(files, recipe, has_tools)
        self._encoder = Encoder(self._template, reasoning=recipe.data.reasoning)
        self._max_length = recipe.data.max_length
        self._too_long = f"its prompt is longer than data.maxLength, {self._max_length} tokens"
        if positions and positions <= self._max_length:
            self._max_length = positions - 1
            self._too_long = f"its prompt leaves no room for an answer in the model's {positions} positions"
        self._rows = self._tokens = self._longest = self._largest_token = 0
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, str] = {}

    def write(self, folder: Path, spool: QuestionSpool, digest: str) -> None:
        folder.mkdir()
        with (folder / FIELDS_FILE).open("wb") as file:

            def prompts() -> Iterator[Prompt]:
                for location, fields, question in spool:
                    file.write(fields + b"\n")
                    yield self._count(self._prompt(question), location)

            write_prompts(folder, prompts())
        self._template.tokenizer.save_pretrained(folder / "tokenizer")
        (folder / CONTENTS_FILE).write_text(self._contents(spool, digest).model_dump_json(), encoding="utf-8")

    def _prompt(self, question: Question) -> Prompt:
        try:
            tokens = self._tokenize(question)
        except UnusableRowError as cause:
            why = self._too_long if isinstance(cause, TooLongError) else str(cause)
            return Prompt(numpy.zeros(0, numpy.int32), [], why)
        return Prompt(numpy.array(tokens, numpy.int32), [] if isinstance(question, Document) else question.tools)

    def _tokenize(self, question: Question) -> list[int]:
        tokenizer, is_text = self._template.tokenizer, isinstance(question, Document)
        text = question.text if isinstance(question, Document) else self._encoder.prompt_of(question).prompt
        if not text.strip():
            raise UnusableRowError("its prompt is empty")
        check_length(tokenizer, text, self._max_length)
        tokens: list[int] = tokenizer(text, add_special_tokens=is_text, verbose=False)["input_ids"]
        if is_text and len(tokens) > 1 and tokens[-1] == tokenizer.eos_token_id:
            tokens.pop()  # some tokenizers end every text
        if len(tokens) > self._max_length:
            raise TooLongError(len(tokens))
        return tokens

    def _count(self, prompt: Prompt, location: str) -> Prompt:
        self._rows += 1
        self._tokens += len(prompt.tokens)
        self._longest = max(self._longest, len(prompt.tokens))
        self._largest_token = int(prompt.tokens.max(initial=self._largest_token))
        if cause := prompt.skipped:
            cause = cause if cause in self._skipped or len(self._skipped) < _MOST_CAUSES else "it has another fault"
            self._skipped[cause] += 1
            self._first_skipped.setdefault(cause, location)
        return prompt

    def _contents(self, spool: QuestionSpool, digest: str) -> PromptsInfo:
        skipped = self._skipped.total()
        summary = DataSummary(
            rows=self._rows,
            train_rows=0,
            holdout_rows=0,
            skipped_rows=skipped,
            tokens=self._tokens,
            supervised_tokens=0,
            formats=spool.formats,
        )
        unasked = f"{skipped} rows cannot be asked, and get a prediction of null. details.jsonl says why."
        return PromptsInfo(
            digest=digest,
            summary=summary,
            longest=self._longest,
            longest_answer=0,
            largest_token=self._largest_token,
            warnings=([unasked] if skipped else []) + spool.warnings,
            skipped=self._skipped,
            first_skipped=self._first_skipped,
            call_syntax=self._template.call_syntax,
            stop_token=self._encoder.stop_token,
        )
