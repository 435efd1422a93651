"""Rows from JSON text, one at a time: in an array, a line each, or one after another in any layout.

Python's own parser reads each row from a window on the file. A streaming parser such as yajl would refuse the NaN
that pandas writes, and hold a string of any length in memory.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import MalformedRowError
from slurmtune_trainer.data.formats.row_limits import MAX_ROW_CHARACTERS, check_depth, check_size, parser_limits

_CHUNK = 1 << 16
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte-order marks


def json_rows(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    window, number = _Window(file), 0
    try:
        while opening := window.peek():
            if opening != "[":
                yield f"{name}, line {window.line}", window.take_value()
                continue
            window.skip(1)
            while window.peek() != "]":
                number += 1
                yield f"{name}, row {number}", window.take_value()
                if (after := window.peek()) not in (",", "]"):
                    raise MalformedRowError(f"not valid JSON ({'a comma is missing' if after else 'it is cut short'})")
                window.skip(after == ",")
            window.skip(1)
    except MalformedRowError as error:
        location = f"{name}, line {window.line}"
        raise InputError("InvalidData", f"{error}. Fix or remove it.", location=location) from error


class _Window:
    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    def skip(self, characters: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + characters)
        self._position += characters

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self.skip(len(self._text) - self._position)
            if not self._read_more():
                return ""
        self.skip(found.start() - self._position)
        return found[0]

    def take_value(self) -> Any:
        while True:
            try:
                with parser_limits("the row"):
                    value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # Apart from a string, the longest token that the window's edge can cut is an escaped surrogate pair.
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (at_edge and self._read_more()):
                    raise MalformedRowError(f"not valid JSON ({self._describe(error)})") from None
        check_depth(value, self._text[self._position : end], "the row")
        self.skip(end - self._position)
        return value

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        check_size(held)
        # Doubling keeps the time for a long row linear.
        if more := self._file.read(min(max(_CHUNK, held), MAX_ROW_CHARACTERS + 1 - held)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _describe(self, error: json.JSONDecodeError) -> str:
        before = self._text[self._position : error.pos]
        line = self.line + before.count("\n")
        column = len(before) - before.rfind("\n")
        where = f"character {column} of the row" if line == self.line else f"line {line}, column {column}"
        return f"{error.msg.removesuffix(' at')} at {where}"
