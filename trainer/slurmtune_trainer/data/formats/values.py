"""Single values of a row: blanks, text, and data that is kept in a string as JSON or in Python's notation."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.row_limits import check_depth, parser_limits

MAX_PYTHON_LITERAL = 200_000  # Python's own parser needs a hundred times the text's memory
_STARTS_AS_PYTHON = re.compile(r"(array\()?[\[{\s]+'")
_STARTS_AS_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|,\s*dtype=[^)]+|array\(|[\w.+-]+|\S""")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")


def is_blank(value: Any) -> bool:
    # pandas writes NaN for an empty cell.
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def holds_nothing(value: Any) -> bool:
    return is_blank(value) or value in ([], {})


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if not isinstance(value, int | float):
        raise MalformedRowError(f"{field} must be text")
    return json.dumps(value)


def text_or_json(value: Any, field: str) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text_of(value, field)


def lower_case_keys(row: Json) -> Json:
    """If a row has both `Text` and `text`, the lower-case one wins."""
    lowered = {key.strip().lower(): value for key, value in row.items()}
    return lowered if len(lowered) == len(row) else {key: row.get(key, value) for key, value in lowered.items()}


def pop_first(fields: Json, *names: str) -> Any:
    """Takes the first of the fields that holds something. The others stay, and so count as left out."""
    blank = None
    for name in names:
        if (value := fields.get(name)) is not None:
            if value != "" and value != []:
                return fields.pop(name)
            blank = value if blank is None else blank
    return blank


def words_of(name: str) -> list[str]:
    """The words of a field's name, however it is cased, and without its digits."""
    return [word.lower() for word in _WORD.findall(name)]


def decoded(value: Any, field: str) -> Any:
    """Data sets often keep nested JSON as a string, and pandas writes it to CSV in Python's notation."""
    if not isinstance(value, str):
        return value
    try:
        with parser_limits(field):
            parsed = json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        if not _STARTS_AS_PYTHON.match(value) or len(value) > MAX_PYTHON_LITERAL:
            problem = f"{error.msg}, at character {error.pos + 1}"
            raise MalformedRowError(f"{field} is not valid JSON ({problem})") from error
        parsed = python_literal(value, field)
    check_depth(parsed, value, field)
    return parsed


def unpacked(value: Any) -> Any:
    """The object, or list of objects, that a text spells. Any other value stays as it is."""
    if isinstance(value, str) and _STARTS_AS_OBJECT.match(value):
        with suppress(MalformedRowError):
            return decoded(value, "")
    return value


def objects(value: Any, field: str) -> list[Json]:
    value = decoded(value, field)
    items = [] if value is None else value if isinstance(value, list) else [value]
    items = [decoded(item, field) for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise MalformedRowError(f"{field} must be a list of objects")
    return items


def python_literal(text: str, field: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return json.loads(json.dumps(ast.literal_eval(_without_numpy(text))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise MalformedRowError(f"{field} does not hold valid JSON") from error


def _without_numpy(text: str) -> str:
    """numpy prints a list with no commas, and one inside a dictionary as `array([...], dtype=object)`."""
    tokens = [""]
    for token in _PYTHON_TOKEN.findall(text):
        if token[0] in "{'\"" and tokens[-1].endswith(("}", "'", '"')):
            tokens.append(",")
        if not (token.startswith(",") and "dtype" in token):
            tokens.append({"array(": "(", "nan": "None"}.get(token, token))
    return " ".join(tokens).strip()
