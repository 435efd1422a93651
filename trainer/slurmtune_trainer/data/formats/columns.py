"""Column aliases, the `columns` mapping, and the error for columns that fit no format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.messages import is_blank, lower_case_keys

# Each column that some format reads, with the other names that it is found under.
ALIASES: dict[str, tuple[str, ...]] = {
    "messages": (),
    "conversations": ("conversation",),
    "system": ("system_prompt",),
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
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected"),
    "text": (),
}
KNOWN_NAMES = frozenset(ALIASES).union(*ALIASES.values())


class ColumnsError(MalformedRowError):
    """The fault is with the source as a whole, so the message has its own advice."""


def rename_columns(given: Json, columns: Mapping[str, str]) -> Json:
    """The row with lower-case keys, renamed as `columns` says."""
    row = lower_case_keys(given)
    mapped = {}
    for key, name in lower_case_keys(dict(columns)).items():
        if key not in ALIASES:
            raise ColumnsError(f"columns has the unknown key {key[:30]}. Its keys may be {', '.join(ALIASES)}")
        if name.strip().lower() not in row:
            raise ColumnsError(f"columns names {name}, which is not among the columns {_names(given)}. Correct it")
        mapped[key] = given[name] if name in given else row[name.strip().lower()]
    taken = {name.strip().lower() for name in columns.values()}
    return {key: value for key, value in row.items() if key not in taken} | mapped if mapped else row


def has(row: Json, column: str) -> bool:
    return column in row or not row.keys().isdisjoint(ALIASES.get(column, ()))


def is_filled(row: Json, column: str) -> bool:
    return any(not is_blank(row.get(name)) for name in (column, *ALIASES.get(column, ())))


def cell(row: Json, column: str) -> Any:
    if not is_blank(row.get(column)):
        return row[column]
    names = [name for name in ALIASES.get(column, ()) if not is_blank(row.get(name))]
    if len(names) > 1 and any(row[name] != row[names[0]] for name in names):
        raise ColumnsError(
            f"{' and '.join(names)} could each be the {column}. Choose, as in {_as_setting({column: names[0]})}"
        )
    return row[names[0]] if names else None


def _names(row: Json) -> str:
    return ", ".join(name[:30] for name in list(row)[:20]) + (", ..." if len(row) > 20 else "")


def columns_error(given: Json, wanted: str | None, needs: tuple[str, ...]) -> ColumnsError:
    """`wanted` is the format that the user named, if any, and `needs` are its columns."""
    if "ground_truth" in given and len(given) == 2:
        return ColumnsError("this is a BFCL answer file, which holds no questions. Give those to `slurmtune score`")
    if "function" in given and isinstance(given.get("question"), list):
        return ColumnsError("this is a BFCL question file, which holds no answers. Give it to `slurmtune score`")
    problem = f"the columns {_names(given)} " + (f"do not fit the format {wanted}" if wanted else "fit no format")
    lists = {name: value[0] for name, value in given.items() if isinstance(value, list) and value}
    lists = {name: lower_case_keys(first) for name, first in lists.items() if isinstance(first, dict)}
    chats = [name for name, first in lists.items() if "role" in first or "from" in first]
    if wrappers := [name for name in lists if name not in chats and KNOWN_NAMES & lists[name].keys()]:
        return ColumnsError(f"{problem}. If the rows are inside {wrappers[0][:30]}, save that list as the whole file")
    texts = [name for name, value in given.items() if isinstance(value, str) and not _is_id(name)]
    row = lower_case_keys(given)
    is_text = len(texts) == 1 and not (has(row, "prompt") or has(row, "completion"))
    needs = needs or (("messages",) if chats else ("text",) if is_text else ("prompt", "completion"))
    used = {name for column in needs for name in (column, *ALIASES.get(column, ()))}
    spare = iter(name[:30] for name in chats + texts if name.strip().lower() not in used)
    guess = {column: next(spare, "COLUMN") for column in needs if not has(row, column)}
    return ColumnsError(f"{problem}. Say which is which, as in {_as_setting(guess)}")


def _is_id(name: str) -> bool:
    return bool(re.fullmatch(r"(.*[_ ])?(id|uuid|idx|index)", name.strip().lower()))


def _as_setting(columns: dict[str, str]) -> str:
    quoted = {
        key: name if re.fullmatch(r"[^\W\d]\w*", name) else json.dumps(name, ensure_ascii=False)
        for key, name in columns.items()
    }
    in_yaml = ", ".join(f"{key}: {name}" for key, name in quoted.items())
    flags = " ".join(f"--column {key}={name}" for key, name in quoted.items())
    return f"`columns: {{{in_yaml}}}` (on the command line, {flags})"
