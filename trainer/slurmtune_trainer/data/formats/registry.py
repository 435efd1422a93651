"""Row formats: how each is recognised, and how it becomes an example."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slurmtune_api.recipe import DataFormat
from slurmtune_trainer.data.examples import Conversation, Document, Example, Json, MalformedRowError
from slurmtune_trainer.data.formats.columns import cell, columns_error, has, is_filled, rename_columns
from slurmtune_trainer.data.formats.hermes import parse_tags
from slurmtune_trainer.data.formats.messages import read_messages, refuse_media, text_of, turn
from slurmtune_trainer.data.formats.pairs import read_pair
from slurmtune_trainer.data.formats.prompts import holds_messages, read_answer, read_prompt, with_system
from slurmtune_trainer.data.formats.row_limits import check_depth, check_size
from slurmtune_trainer.data.formats.tools import read_calls, read_tools

_STRICT_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def _conversation(row: Json, messages: list[Json]) -> Conversation:
    parts, tools = parse_tags([with_system(row, messages)], read_tools(cell(row, "tools")))
    return Conversation(parts[0], tools)


def _messages(row: Json) -> Conversation:
    return _conversation(row, read_messages(cell(row, "messages"), "messages"))


def _sharegpt(row: Json) -> Conversation:
    return _conversation(row, read_messages(cell(row, "conversations"), "conversations"))


def _xlam(row: Json) -> Conversation:
    calls = read_calls(cell(row, "answers"), "answers")
    answer = turn("assistant", "") | {"tool_calls": calls} if calls else turn("assistant", "[]")
    return _conversation(row, [turn("user", text_of(row["query"], "query")), answer])


def _alpaca(row: Json) -> Conversation:
    return _conversation(row, read_prompt(row, "instruction") + _answer(row, "output"))


def _completion(row: Json) -> Conversation:
    if row.get("label") is False:
        raise MalformedRowError("label is false, which marks an answer that must not be learned")
    column = "prompt" if has(row, "prompt") else "input"
    as_json = holds_messages(cell(row, column), cell(row, "completion"))
    prompt = read_prompt(row, column, as_json=as_json)
    # As in TRL, only the completion is trained.
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return _conversation(row, context + _answer(row, "completion", as_json))


def _answer(row: Json, column: str, as_json: bool = False) -> list[Json]:
    answer = read_answer(cell(row, column), column, as_json=as_json)
    if answer and (reasoning := text_of(cell(row, "reasoning"), "reasoning")):
        answer[-1].setdefault("reasoning_content", reasoning)
    return answer


def _text(row: Json) -> Document:
    return Document(text_of(row["text"], "text"))


@dataclass(frozen=True)
class Format:
    name: DataFormat
    columns: tuple[str, ...]
    """Of formats whose columns fit a row equally well, the first in FORMATS wins."""
    read: Callable[[Json], Example]


FORMATS = (
    Format("messages", ("messages",), _messages),
    Format("xlam", ("query", "answers", "tools"), _xlam),
    Format("sharegpt", ("conversations",), _sharegpt),
    Format("alpaca", ("instruction", "output"), _alpaca),
    Format("completion", ("prompt", "completion"), _completion),
    Format("completion", ("input", "completion"), _completion),
    Format("preference", ("chosen", "rejected"), read_pair),
    Format("text", ("text",), _text),
)


def to_example(
    row: Json, format: DataFormat | None = None, columns: Mapping[str, str] | None = None, prefer_pairs: bool = False
) -> Example:
    """Detects the row's format and parses it. The example is checked to be strict JSON in UTF-8."""
    named = rename_columns(row, columns or {})
    refuse_media(named, "the row")
    candidates = [found for found in FORMATS if format in (None, found.name)]
    if not (fitting := [found for found in candidates if all(has(named, column) for column in found.columns)]):
        raise columns_error(row, format, candidates[0].columns if format else ())
    # The columns that the user maps say which format is meant. `input` belongs to several.
    mapped = {key.strip().lower() for key in columns or ()} - {"input"}
    try:
        example = _read_best(named, fitting, mapped, prefer_pairs)
        written = _STRICT_JSON.encode(vars(example))
        written.encode()
    except UnicodeEncodeError as error:
        raise MalformedRowError("the row holds half a character (a lone surrogate)") from error
    except (ValueError, TypeError) as error:
        raise MalformedRowError("the row holds a value that JSON lacks, such as NaN, a date or bytes") from error
    check_size(len(written))
    check_depth(vars(example), written, "the row")
    return example


def _read_best(row: Json, fitting: list[Format], mapped: set[str], prefer_pairs: bool) -> Example:
    if len(fitting) == 1:
        return fitting[0].read(row)
    # In merged tables, the columns of the other formats are there but empty.
    filled = [found for found in fitting if all(is_filled(row, column) for column in found.columns)]
    begun = [found for found in fitting if any(is_filled(row, column) for column in found.columns)]
    is_pair = any(found.name == "preference" for found in filled)
    if is_pair and prefer_pairs:
        return read_pair(row)
    # `text` often stands beside other columns as their rendering, and must not stand in when one of them is empty.
    usable = [found for found in filled if found.name != "text"] or begun or fitting
    best = max(usable + fitting, key=lambda found: len(mapped.intersection(found.columns)))
    example = best.read(row)
    # Beside chosen and rejected, a conversation that stops at the question is only their prompt.
    if is_pair and isinstance(example, Conversation) and [m["role"] for m in example.messages[-1:]] != ["assistant"]:
        return read_pair(row)
    return example
