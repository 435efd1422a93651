"""The child process that runs what a user wrote: a function, a pattern or a schema. Any of them may never end.

Each request and each reply is a line of JSON. The first request says what to load.
"""

import json
import linecache
import math
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

Json = dict[str, Any]
Function = Callable[[Any], Any]
_MODULE = "slurmtune_grader"


class MistakeError(Exception):
    """Its message quotes no row."""


def _load_search(program: Json) -> Function:
    pattern = _compiled(program)
    return lambda text: bool(pattern.search(text))


def _load_extract(program: Json) -> Function:
    pattern = _compiled(program)

    def last_match(text: str) -> str | None:
        # A pattern such as (.*) also matches the nothing at a text's end.
        matches = [match for match in pattern.finditer(text) if match[0] or any(match.groups())]
        return next((g for g in matches[-1].groups() if g is not None), matches[-1][0]) if matches else None

    return last_match


def _compiled(program: Json) -> re.Pattern[str]:
    try:
        return re.compile(program["pattern"], re.IGNORECASE if program.get("ignoreCase") else 0)
    except (re.error, OverflowError) as error:
        raise MistakeError(f"is no regular expression ({error})") from None


def _load_schema(program: Json) -> Function:
    from slurmtune_trainer.metrics.graders.json_schema import validator_of

    try:
        return validator_of(program["schema"]).is_valid
    except ValueError as error:
        raise MistakeError(str(error)) from None


def _load_python(program: Json) -> Function:
    code, path = program["code"], program["path"]
    module = sys.modules[_MODULE] = ModuleType(_MODULE)  # dataclasses and pickle look a module up by its name
    if path:
        module.__file__ = path
        sys.path.insert(0, str(Path(path).parent))
    linecache.cache[_MODULE] = (len(code), None, code.splitlines(keepends=True), _MODULE)
    try:
        exec(compile(code, _MODULE, "exec"), vars(module))
    except SyntaxError as error:
        raise MistakeError(f"has a syntax error in line {error.lineno} ({error.msg})") from error
    if not callable(grade := getattr(module, "grade", None)):
        raise MistakeError("defines no function grade(sample, item)")
    return lambda arguments: _as_mark(grade(*arguments))


def _as_mark(result: Any) -> float:
    if isinstance(result, str) or not hasattr(result, "__float__"):  # numpy's strings have that method too
        raise MistakeError(f"returned {'None' if result is None else f'a {type(result).__name__}'}, not a number")
    if not 0 <= (mark := float(result)) <= 1:
        found = "NaN" if math.isnan(mark) else "more than 1" if mark > 1 else "less than 0"
        raise MistakeError(f"returned {found}, where marks are from 0 to 1")
    return mark


_LOADERS = {"search": _load_search, "extract": _load_extract, "schema": _load_schema, "python": _load_python}


def _failure(error: BaseException, code: str) -> Json:
    if isinstance(error, MistakeError):
        return {"error": str(error), "detail": ""}
    # An exception's text may quote a row. Only a name that the code itself spells out is safe to show.
    name = error.args[0] if isinstance(error, KeyError) and error.args else getattr(error, "name", None)
    shown = f" for {name[:40]!r}" if isinstance(name, str) and name and name in code else ""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _MODULE]
    problem = f"raised {type(error).__name__}{shown}{f' in line {lines[-1]}' if lines else ''}"
    if isinstance(error, TypeError) and code and not lines:
        problem += ", so check that it is grade(sample, item)"
    return {"error": problem, "detail": "".join(traceback.format_exception(error, limit=-3))}


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever the user's code reads or prints, it does not meet the pipes.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    function, code = None, ""
    for line in requests:
        value, seconds = json.loads(line)
        signal.alarm(math.ceil(seconds) + 10)  # ends a hang even if the parent has died
        reply: Json = {"value": None}
        try:
            if function:
                reply["value"] = function(value)
            else:
                code = value.get("code", "")
                function = _LOADERS[value["kind"]](value)
        except BaseException as error:
            reply = _failure(error, code)
        signal.alarm(0)
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()
    os._exit(0)  # the user's threads may never end


if __name__ == "__main__":
    main()
