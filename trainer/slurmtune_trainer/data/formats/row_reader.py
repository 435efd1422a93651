"""Turns the rows of one source into examples, and sees to it that each of their fields is used or named."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.core.records import RowKind
from slurmtune_trainer.data.examples import Conversation, Example, Json, MalformedRowError, Pair, UnusableRowError
from slurmtune_trainer.data.formats import marks, refusals
from slurmtune_trainer.data.formats.columns import ALIASES, Columns, unknown_column_error
from slurmtune_trainer.data.formats.guesses import no_pair_error
from slurmtune_trainer.data.formats.messages import refuse_media
from slurmtune_trainer.data.formats.registry import read_format
from slurmtune_trainer.data.formats.row_limits import check_depth, check_size
from slurmtune_trainer.data.formats.row_template import CompiledTemplate
from slurmtune_trainer.data.formats.values import holds_nothing
from slurmtune_trainer.data.formats.vendors import unwrap
from slurmtune_trainer.data.prompting import Prompting

_STRICT_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class ReadRow(NamedTuple):
    example: Example
    format: str
    left_out: list[str]


class RowReader:
    def __init__(
        self,
        dataset: Dataset,
        sample: Callable[[], Iterable[Json]],
        kind: RowKind | None = None,
        *,
        need_answer: bool = True,
        prefer_pairs: bool = False,
        prompting: Prompting | None = None,
    ) -> None:
        """`sample` reads the source's first rows again, for the few questions that one row cannot answer.

        With `prompting`, a row needs no answer, and one that it has is read with all the usual checks.
        """
        self._dataset, self._sample, self._kind = dataset, sample, kind
        self._need_answer, self._prompting = need_answer and not prompting, prompting
        self._prefer_pairs = prefer_pairs or kind == "pairs"
        self._is_templated = bool(dataset.template and dataset.template.prompt)
        self._is_chosen = bool(dataset.format or dataset.columns or self._is_templated) or kind == "blocks"
        self._template: CompiledTemplate | None = None
        self._is_two_valued, self._are_equal = cache(self._look_at_column), cache(self._compare_columns)
        self._check_is_a_column = cache(self._look_for_column)
        self.notes: dict[str, None] = {}
        """Warnings about the source, besides the fields that are left out."""

    def read(self, given: Json) -> ReadRow:
        """The example is checked to be strict JSON in UTF-8. Raises UnusableRowError for a row to skip."""
        try:
            row = self._columns(given)
            # With no task to choose, as in `convert`, ms-swift's rejected answer is kept.
            prefer_pairs = self._prefer_pairs or (self._kind is None and _has_only_rejected(row))
            format, example = read_format(row, prefer_pairs=prefer_pairs, need_pairs=self._kind == "pairs")
            written = _STRICT_JSON.encode(vars(example))
            written.encode()
        except UnicodeEncodeError as error:
            raise MalformedRowError("the row holds half a character (a lone surrogate)") from error
        except (ValueError, TypeError) as error:
            raise MalformedRowError("the row holds a value that JSON lacks, such as NaN, a date or bytes") from error
        check_size(len(written))
        check_depth(vars(example), written, "the row")
        if self._kind == "pairs" and not isinstance(example, Pair):
            raise no_pair_error(row, "the task dpo needs a chosen and a rejected answer in each row")
        if not self._need_answer and isinstance(example, Conversation):
            example = _without_empty_answer(example)
        unused = {name: value for name, value in row.unused().items() if name and not holds_nothing(value)}
        if unused and not self._is_chosen:
            refusals.check_unused(row, unused, example, format)
        if row.mapped:
            refusals.check_obeyed(row, format)
        refusals.check_nested(row)
        if unused and isinstance(example, Conversation):
            example = self._heed_marks(row, unused, example)
        # Where nothing is learned, only what a prompt may lack is of interest.
        names = list(unused) if row.uses_answer else refusals.of_prompts(row, unused)
        return ReadRow(example, "template" if self._is_templated else format, names + row.left_out.names)

    def _columns(self, given: Json) -> Columns:
        row = Columns(given, self._dataset, need_answer=self._need_answer, prompting=self._prompting)
        for key, name in self._dataset.columns.items() if self._prompting else ():
            if key.strip().lower() not in row.mapped:  # this row may lack its answer, or the name may be misspelt
                self._check_is_a_column(name)
        if template := self._dataset.template:
            if not self._template:
                self._template = CompiledTemplate(template, given, self._all_columns, row.uses_answer)
                self.notes.update(dict.fromkeys(self._template.notes))
            self._template.apply(row)
        unwrap(row)
        refuse_media(
            {key: row.values[key] for key in row.values if row.sources[key] not in row.used_sources}, "the row"
        )
        if self._prompting:
            _drop_blank_answers(row)
        if not self._need_answer and self._dataset.format != "text" and not row.is_mapped("text"):
            _allow_no_answer(row)
        return row

    def _heed_marks(self, row: Columns, unused: Json, example: Conversation) -> Conversation:
        if name := self._mark_of_bad(row, unused):
            if self._prompting:
                self.notes[f"answers that their {name[:30]} marks as bad are not used as references"] = None
            if not self._need_answer:
                return _without_answer(example)
            self.notes[f"rows whose {name[:30]} marks the answer as bad are skipped"] = None
            raise UnusableRowError(f"its {name[:30]} marks the answer as bad (if it means something else, ignore it)")
        answer = example.messages[-1]["content"] if example.messages else None
        if self._need_answer and answer and answer == row.values.get("rejected") != row.values.get("chosen", answer):
            self.notes["some answers equal their row's rejected one. Set format: preference to learn chosen"] = None
        for name in [name for name in unused if marks.is_mark(name) and not self._is_answer(row, name)]:
            value = marks.spelling(unused[name])
            is_verdict = value in ("true", "false") or (value in marks.TWO_VALUED and self._is_two_valued(name))
            if is_verdict:
                del unused[name]  # it was heeded
            elif self._need_answer and (marks.is_rating(name) or marks.may_say_bad(name, value)):
                self.notes[f"answers are learned whatever their {name[:30]}. Remove any that it rates as poor"] = None
        return example

    def _mark_of_bad(self, row: Columns, unused: Json) -> str | None:
        for name, value in unused.items():
            if isinstance(value, dict):
                if any(marks.says_bad(key, inner) for key, inner in value.items()):
                    return name
            elif not marks.is_mark(name) or self._is_answer(row, name):
                continue
            elif marks.says_bad(name, value) or (marks.may_say_bad(name, value) and self._is_two_valued(name)):
                return name
        return None

    def _is_answer(self, row: Columns, name: str) -> bool:
        """A label beside its label_text, or one that always equals the answer, is the answer and no verdict."""
        if name.lower() in ("chosen", "rejected") and row.has("chosen") and row.has("rejected"):
            return True
        value = marks.spelling(row.given[name])
        return any(
            source.lower().startswith(name.lower())
            or (marks.spelling(row.given.get(source)) == value != "" and self._are_equal(name, source))
            for source in row.used_sources
        )

    def _compare_columns(self, one: str, other: str) -> bool:
        return all(marks.spelling(row.get(one)) == marks.spelling(row.get(other)) for row in self._sample())

    def _look_at_column(self, name: str) -> bool:
        counts = Counter(marks.spelling(row[name]) for row in self._sample() if not holds_nothing(row.get(name)))
        verdicts = [count for value, count in counts.items() if value in marks.TWO_VALUED]
        # A stray value, such as a row of totals has, must not turn every bad answer into a good one.
        if sum(verdicts) < 0.99 * counts.total():
            return False
        # In a table of the user's own, a column that holds one value is more likely the first of several classes.
        return len(verdicts) > 1 or not self._dataset.columns

    def _look_for_column(self, name: str) -> None:
        columns = self._all_columns()
        if name.strip().lower() not in {column.strip().lower() for column in columns}:
            raise unknown_column_error(name, columns)

    def _all_columns(self) -> list[str]:
        return list({name: None for row in self._sample() for name in row})


def _has_only_rejected(row: Columns) -> bool:
    return (
        row.has("rejected") and not row.has("chosen") and marks.spelling(row.peek("rejected")) not in ("true", "false")
    )


def _drop_blank_answers(row: Columns) -> None:
    """Empty cells are no pair, and do not say that no call is right."""
    for columns in (("answers",), ("chosen", "rejected")):
        if not any(map(row.is_filled, columns)):
            for name in (name for column in columns for name in (column, *ALIASES[column])):
                row.values.pop(name, None)


def _allow_no_answer(row: Columns) -> None:
    """An empty answer lets a prompt fit the format that it would have with one."""
    if any(map(row.has, ("messages", "conversations", "chosen"))) or (row.has("answers") and row.has("tools")):
        return
    if not any(map(row.has, ("instruction", "prompt", "input"))) and row.has("text"):
        row.put("prompt", row.values.pop("text"), row.sources["text"])
    if not row.has("completion"):
        row.put("completion", "")


def _without_empty_answer(example: Conversation) -> Conversation:
    last = example.messages[-1] if example.messages else {}
    is_empty = last.get("role") == "assistant" and not (last["content"].strip() or last.get("tool_calls"))
    return _without_answer(example) if is_empty else example


def _without_answer(example: Conversation) -> Conversation:
    messages = list(example.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Conversation(messages, example.tools)
