"""`datasets[].template`: makes a system prompt, a prompt and an answer from the columns of a table."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from slurmtune_api.recipe import RowTemplate
from slurmtune_trainer.data.examples import MalformedRowError, UnusableRowError
from slurmtune_trainer.data.formats.advice import SourceError, listed
from slurmtune_trainer.data.formats.columns import ALIASES, Columns
from slurmtune_trainer.data.formats.messages import turn
from slurmtune_trainer.data.formats.values import decoded, is_blank

_BRACES = re.compile(r"\{([^{}\n]+)\}")
_PATH = re.compile(r"(?:\.[^.\[\]]+|\[\d+\])*")
_STEP = re.compile(r"\.([^.\[\]]+)|\[(\d+)\]")
_LIKE_A_NAME = re.compile(r"[^\W\d][\w .\[\]-]*")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false|null")


class _Slot(NamedTuple):
    column: str
    path: list[str]
    write: Callable[[Any], str]


def columns_named(template: RowTemplate | None) -> list[str]:
    return [name for text in (template.choices() if template else {}).values() for name in _BRACES.findall(text)]


class CompiledTemplate:
    def __init__(
        self,
        template: RowTemplate,
        first: Collection[str],
        all_columns: Callable[[], Collection[str]],
        uses_answer: bool,
    ) -> None:
        """`first` are the columns of the first row. Later rows may have more, and `all_columns` looks for those."""
        self.notes: list[str] = []
        texts: dict[str, str] = template.choices()
        columns = list(first)
        if any(_unknown_names(text, columns) for text in texts.values()):
            columns = list(dict.fromkeys([*columns, *all_columns()]))
        self._pieces = {key: _parse(text, columns) for key, text in texts.items()}
        # The template of a training run also serves for rows that lack its answer's columns.
        if not uses_answer and _unknown_names(texts.get("completion", ""), columns):
            del texts["completion"], self._pieces["completion"]
        named = {slot.column for pieces in self._pieces.values() for slot in pieces if isinstance(slot, _Slot)}
        for key, text in texts.items():
            self._check_names(key, text, columns, [column for column in columns if column not in named])

    def _check_names(self, key: str, text: str, columns: list[str], spare: list[str]) -> None:
        """Other braces stay as they are, but a misspelt column would be learned in every row."""
        if not (unknown := _unknown_names(text, columns)):
            return
        problem = f"template.{key} has {{{unknown[0][:30]}}}, which is no column"
        spare_by_lower = {name.lower(): name for name in spare}
        for name in unknown:
            if close := get_close_matches(name.lower(), spare_by_lower, n=1, cutoff=0.8):
                meant = spare_by_lower[close[0]]
                raise SourceError(f"template.{key} has {{{name[:30]}}}, which is no column. Write {{{meant}}}")
        if key != "system" and len(self._pieces[key]) == 1:
            raise SourceError(f"{problem}. Name one of {listed(columns)}")
        self.notes.append(f"{problem} and stays as it is")

    def apply(self, row: Columns) -> None:
        for key, pieces in self._pieces.items():
            if key in row.dataset.columns:
                raise SourceError(f"columns and template both give the {key}. Keep one")
            values = {
                index: self._value(row, key, slot) for index, slot in enumerate(pieces) if isinstance(slot, _Slot)
            }
            text = "".join(one.write(values[at]) if isinstance(one, _Slot) else one for at, one in enumerate(pieces))
            if values and key != "system" and all(is_blank(value) for value in values.values()):
                if row.need_answer or (row.uses_answer and key == "prompt"):
                    raise UnusableRowError(f"the columns of template.{key} are empty")
                text = ""
            # As messages, so that no format takes the text for anything else.
            row.put(key, text if key == "system" else [turn("user" if key == "prompt" else "assistant", text)])
        row.mapped.update(self._pieces)

    def _value(self, row: Columns, key: str, slot: _Slot) -> Any:
        lowered = slot.column.strip().lower()
        name = slot.column if slot.column in row.given else row.sources.get(lowered) or slot.column
        row.used_sources.add(name)
        # What the template has placed is not placed again by a format.
        placed = ("reasoning", *ALIASES["reasoning"]) if key == "completion" else ("context", "history")
        if lowered in placed and lowered not in row.mapped:
            row.values.pop(lowered, None)
        value = row.given.get(name)
        for step in slot.path:
            value = None if is_blank(value) else _child(decoded(value, name), step, name)
        return value


def _unknown_names(text: str, columns: Collection[str]) -> list[str]:
    return [name for name in _BRACES.findall(text) if _LIKE_A_NAME.fullmatch(name) and not _find(name, columns)]


def _child(value: Any, step: str, column: str) -> Any:
    if isinstance(value, list) and step.isdecimal():
        return value[int(step)] if int(step) < len(value) else None
    if not isinstance(value, dict):
        raise SourceError(f"template asks for {step[:30]} inside {column[:30]}, which has no such part. Correct it")
    return value.get(step)


def _find(name: str, columns: Collection[str]) -> tuple[str, list[str]] | None:
    """The column that a name in braces stands for, and the path to a value inside it."""
    for column in sorted(columns, key=lambda column: (-len(column.strip()), not name.startswith(column))):
        start = column.strip().lower()
        if start and name.lower().startswith(start) and _PATH.fullmatch(path := name[len(start) :]):
            return column, [key or index for key, index in _STEP.findall(path)]
    return None


def _parse(text: str, columns: Collection[str]) -> list[str | _Slot]:
    slots = [(found, place) for found in _BRACES.finditer(text) if (place := _find(found[1], columns))]
    # With a number in place of each column, a template of JSON is JSON, and shows which of them are inside strings.
    skeleton = text
    for found, _ in slots:
        skeleton = skeleton[: found.start()] + "1" * len(found[0]) + skeleton[found.end() :]
    start, end = _json_span(skeleton)
    strings = [found.span() for found in _JSON_STRING.finditer(skeleton, start, end)]
    pieces: list[str | _Slot] = []
    position = 0
    for found, (column, path) in slots:
        in_string = any(first < found.start() < last for first, last in strings)
        write = _inside_string if in_string else _as_json if start < found.start() < end else _as_text
        pieces += [text[position : found.start()], _Slot(column, path, write)]
        position = found.end()
    return [*pieces, text[position:]]


def _json_span(text: str) -> tuple[int, int]:
    """Where the first object, or list of objects or strings, stands. Prose or a code fence may surround it."""
    for found in re.finditer(r'\{\s*"|\[\s*[{"]', text):
        try:
            return found.start(), json.JSONDecoder(strict=False).raw_decode(text, found.start())[1]
        except (ValueError, RecursionError):
            continue
    return 0, 0


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if is_blank(value) else str(value)


def _inside_string(value: Any) -> str:
    return json.dumps(_as_text(value), ensure_ascii=False)[1:-1]


def _as_json(value: Any) -> str:
    """A CSV file has only text, so a cell that spells a number, a truth value, a list or an object is one."""
    if isinstance(value, str):
        if _JSON_SCALAR.fullmatch(spelled := value.strip().lower()):
            return spelled
        if spelled.startswith(("[", "{")):
            with suppress(MalformedRowError):
                value = decoded(value, "")
    return json.dumps(None if is_blank(value) else value, ensure_ascii=False, default=str)
