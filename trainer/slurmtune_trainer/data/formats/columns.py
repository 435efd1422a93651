"""A row's columns under the names that formats read, with a record of which were read."""

from collections.abc import Iterable
from typing import Any

from slurmtune_api.recipe import Dataset
from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.formats.advice import SourceError, columns_line, listed
from slurmtune_trainer.data.formats.left_out import LeftOut
from slurmtune_trainer.data.formats.values import is_blank
from slurmtune_trainer.data.prompting import Prompting

# Each column that some format reads, with the other names that it is found under.
ALIASES: dict[str, tuple[str, ...]] = {
    "messages": (),
    "conversations": ("conversation",),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "tools": ("functions",),
    "query": (),
    "answers": (),
    "instruction": (),
    "input": (),
    "context": (),
    "history": (),
    "output": ("response", "completion", "answer"),
    "prompt": ("question", "query", "problem"),
    "completion": ("response", "output", "answer", "solution"),
    "reasoning": ("reasoning_content", "thinking"),
    "chosen": ("preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected", "rejected_messages"),
    "text": (),
}
KNOWN_NAMES = frozenset(ALIASES).union(*ALIASES.values())
_OF_ANSWERS = ("completion", "output", "answers", "reasoning", "chosen", "rejected")
_NAMES = {column: (column, *aliases) for column, aliases in ALIASES.items()}


def unknown_column_error(name: str, columns: Iterable[str]) -> SourceError:
    return SourceError(f"columns names {name}, which is not among the columns {listed(columns)}. Correct it")


class Columns:
    def __init__(
        self, given: Json, dataset: Dataset, *, need_answer: bool = True, prompting: Prompting | None = None
    ) -> None:
        self.given, self.dataset = given, dataset
        self._graded = prompting.columns if prompting else frozenset()
        # If a row has both `Text` and `text`, the lower-case one wins.
        self.sources = {name.strip().lower(): name for name in given}
        if len(self.sources) < len(given):
            self.sources |= {name: name for name in given if name in self.sources}
        self.ignored = {name.strip().lower() for name in dataset.ignore}
        nested = {name.rpartition(".")[2] for name in self.ignored}
        # Ignoring a column named `weight` must not unmask the messages.
        self.left_out = LeftOut(nested, {name.rpartition(".")[2] for name in self.ignored - self.sources.keys()})
        self.need_answer = need_answer
        self.uses_answer = need_answer or prompting is not None
        """An answer that is not needed may still be a reward's reference."""
        self.mapped = self._map() if dataset.columns else set()
        """The columns that the user has chosen, by `columns` or `template`."""
        self.values = {key: given[name] for key, name in self.sources.items() if self._is_wanted(key)}
        self.taken: set[str] = set()
        self.used_sources: set[str] = set()

    def _is_wanted(self, key: str) -> bool:
        return key not in self.ignored or key in self.mapped

    def _map(self) -> set[str]:
        chosen = {}
        for key, name in self.dataset.columns.items():
            if key.strip().lower() not in ALIASES:
                raise SourceError(f"columns has the unknown key {key[:30]}. Its keys may be {', '.join(ALIASES)}")
            if name.strip().lower() not in self.sources:
                if not self.need_answer and key.strip().lower() in _OF_ANSWERS:
                    continue
                raise unknown_column_error(name, self.given)
            chosen[key.strip().lower()] = name if name in self.given else self.sources[name.strip().lower()]
        self.sources = {key: name for key, name in self.sources.items() if name not in chosen.values()} | chosen
        return set(chosen)

    def has(self, column: str) -> bool:
        return not self.values.keys().isdisjoint(_NAMES[column])

    def is_filled(self, column: str) -> bool:
        return any(not is_blank(self.values.get(name)) for name in self._names(column))

    def is_mapped(self, column: str) -> bool:
        return not self.mapped.isdisjoint(_NAMES[column])

    def peek(self, column: str) -> Any:
        return self.values.get(self._key_of(column))

    def take(self, column: str) -> Any:
        key = self._key_of(column)
        self.taken.add(key)
        if key in self.values:
            self.used_sources.add(self.sources[key])
        return self.values.get(key)

    def source_of(self, column: str) -> str | None:
        """Its name in the file."""
        return self.sources.get(self._key_of(column))

    def put(self, column: str, value: Any, source: str | None = None) -> None:
        """Gives a column a value that was made from others, or found inside one."""
        self.values[column] = value
        self.sources[column] = source or ""

    def remove(self, key: str) -> Any:
        """For a column whose content is put elsewhere."""
        self.used_sources.add(self.sources[key])
        return self.values.pop(key)

    def unused(self) -> Json:
        """By their names in the file, without those that the user ignores or a reward reads."""
        used = self.used_sources | (self.given.keys() & self._graded) if self._graded else self.used_sources
        rest = {name: value for name, value in self.given.items() if name not in used}
        return {name: rest[name] for name in rest if name.strip().lower() not in self.ignored} if self.ignored else rest

    def _names(self, column: str) -> tuple[str, ...]:
        chosen = self.mapped and tuple(name for name in _NAMES[column] if name in self.mapped)
        return chosen or _NAMES[column]

    def _key_of(self, column: str) -> str:
        names = self._names(column)
        filled = [name for name in names if not is_blank(self.values.get(name))]
        if len(filled) > 1 and filled[0] != column and self._graded:  # such as a solution, and its answer for a reward
            filled = [name for name in filled if self.sources[name] not in self._graded] or filled[:1]
        if len(filled) > 1 and filled[0] != column and any(self.values[n] != self.values[filled[0]] for n in filled):
            if not self.uses_answer and column in _OF_ANSWERS:
                return ""
            sources = [self.sources[name] for name in filled]
            line = columns_line(self.dataset.columns | {column: sources[0]})
            raise SourceError(f"{' and '.join(sources)} could each be the {column}. Choose, as in {line}")
        return filled[0] if filled else next((name for name in names if name in self.values), column)
