"""Row formats: how each is recognised, and how it becomes an example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slurmtune_api.recipe import DataFormat, Dataset
from slurmtune_trainer.data.examples import Conversation, Document, Example, Json
from slurmtune_trainer.data.formats.columns import Columns
from slurmtune_trainer.data.formats.guesses import no_format_error
from slurmtune_trainer.data.formats.hermes import parse_tags
from slurmtune_trainer.data.formats.messages import read_messages, turn
from slurmtune_trainer.data.formats.pairs import read_pair, with_rejected
from slurmtune_trainer.data.formats.prompts import holds_messages, read_answer, read_prompt, with_reasoning, with_system
from slurmtune_trainer.data.formats.tools import read_calls, read_tools
from slurmtune_trainer.data.formats.values import text_of
from slurmtune_trainer.data.formats.vendors import unwrap


def _conversation(row: Columns, messages: list[Json]) -> Conversation:
    tools = read_tools(row.take("tools"), row.left_out)
    parts, tools = parse_tags([with_system(row, messages)], tools, row.left_out)
    return Conversation(parts[0], tools)


def _chat(row: Columns, column: str) -> Conversation:
    messages = read_messages(row.take(column), column, row.left_out)
    is_answered = [message["role"] for message in messages[-1:]] == ["assistant"]
    has_answer = any(message["role"] == "assistant" for message in messages)
    # As in ms-swift, the answer may have a column of its own.
    if not is_answered and row.is_filled("completion") and (row.is_mapped("completion") or not has_answer):
        return _conversation(row, _as_context(messages) + with_reasoning(row, read_answer(row, "completion")))
    return _conversation(row, with_reasoning(row, messages) if row.is_mapped("reasoning") else messages)


def _xlam(row: Columns) -> Conversation:
    calls = read_calls(row.take("answers"), "answers", row.left_out)
    answer = turn("assistant", "") | {"tool_calls": calls} if calls else turn("assistant", "[]")
    return _conversation(row, [turn("user", text_of(row.take("query"), "query")), answer])


def _alpaca(row: Columns) -> Conversation:
    return _conversation(row, read_prompt(row, "instruction") + with_reasoning(row, read_answer(row, "output")))


def _completion(row: Columns) -> Conversation:
    column = next(column for column in ("prompt", "input", "text") if row.has(column))
    as_messages = holds_messages(row.peek(column), row.peek("completion"))
    prompt = read_prompt(row, column, as_messages=as_messages)
    answer = with_reasoning(row, read_answer(row, "completion", as_messages=as_messages))
    return _conversation(row, _as_context(prompt) + answer)


def _as_context(messages: list[Json]) -> list[Json]:
    """As in TRL, only the completion is trained."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _text(row: Columns) -> Document:
    return Document(text_of(row.take("text"), "text"))


@dataclass(frozen=True)
class Format:
    name: DataFormat
    columns: tuple[str, ...]
    """Of formats whose columns fit a row equally well, the first in FORMATS wins."""
    read: Callable[[Columns], Example]


FORMATS = (
    Format("messages", ("messages",), lambda row: _chat(row, "messages")),
    Format("xlam", ("query", "answers", "tools"), _xlam),
    Format("sharegpt", ("conversations",), lambda row: _chat(row, "conversations")),
    Format("alpaca", ("instruction", "output"), _alpaca),
    Format("completion", ("prompt", "completion"), _completion),
    Format("completion", ("input", "completion"), _completion),
    Format("preference", ("chosen", "rejected"), read_pair),
    Format("text", ("text",), _text),
)
_TEXT_AS_PROMPT = Format("completion", ("text", "completion"), _completion)


def to_example(
    row: Json, format: DataFormat | None = None, columns: Mapping[str, str] | None = None, prefer_pairs: bool = False
) -> Example:
    """Parses one row that belongs to no source. Only `RowReader` says what that leaves out."""
    unwrap(named := Columns(row, Dataset(source="/row", format=format, columns=dict(columns or {}))))
    return read_format(named, prefer_pairs=prefer_pairs, need_pairs=False)[1]


def read_format(row: Columns, *, prefer_pairs: bool, need_pairs: bool) -> tuple[DataFormat, Example]:
    """Detects the row's format and parses it."""
    wanted = row.dataset.format
    # In ms-swift's pairs, the chosen answer is the row's own.
    if (prefer_pairs or wanted == "preference") and row.is_filled("rejected") and not row.has("chosen"):
        for found in _fitting(row, None):
            if isinstance(example := found.read(row), Conversation):
                return "preference", with_rejected(row, example)
    if not (fitting := _fitting(row, wanted) or _fitting_without_answer(row, wanted)):
        needs = next((found.columns for found in FORMATS if found.name == wanted), ())
        raise no_format_error(row, ("chosen", "rejected") if need_pairs else needs)
    if len(fitting) == 1:
        return fitting[0].name, fitting[0].read(row)
    # In merged tables, the columns of the other formats are there but empty.
    filled = [found for found in fitting if all(map(row.is_filled, found.columns))]
    begun = [found for found in fitting if any(map(row.is_filled, found.columns))]
    is_pair = any(found.name == "preference" for found in filled)
    if is_pair and prefer_pairs and (row.is_mapped("chosen") or not row.is_mapped("completion")):
        return "preference", read_pair(row)
    # `text` often stands beside other columns as their rendering, and must not stand in when one of them is empty.
    usable = [found for found in filled if found.name != "text"] or begun or fitting
    best = max(usable + fitting, key=lambda found: _agreement(row, found)) if row.mapped else usable[0]
    example = best.read(row)
    # Beside chosen and rejected, a conversation that stops at the question is only their prompt.
    if is_pair and isinstance(example, Conversation) and [m["role"] for m in example.messages[-1:]] != ["assistant"]:
        return "preference", read_pair(row)
    return best.name, example


def _fitting(row: Columns, wanted: DataFormat | None) -> list[Format]:
    fitting = [found for found in FORMATS if wanted in (None, found.name) and all(map(row.has, found.columns))]
    if row.is_mapped("completion") and row.has("text") and wanted in (None, "completion"):
        return [found for found in fitting if found.name != "text"] or [_TEXT_AS_PROMPT]
    # With a prompt chosen, a text is no stand-in for the missing answer.
    return [found for found in fitting if found.name != "text"] if row.is_mapped("prompt") else fitting


def _fitting_without_answer(row: Columns, wanted: DataFormat | None) -> list[Format]:
    """Without their answers, the rows of these formats are a prompt with an empty completion."""
    is_optional = row.uses_answer and not row.need_answer and wanted in ("xlam", "preference")
    return (
        _fitting(row, None) if is_optional and not any(map(row.is_filled, ("completion", "chosen", "answers"))) else []
    )


def _agreement(row: Columns, found: Format) -> tuple[int, int]:
    """The columns that the user maps say which format is meant. `input` belongs to several."""
    if "input" in found.columns:
        return int(row.is_mapped("completion")), 0
    return sum(map(row.is_mapped, found.columns)), len(row.mapped.intersection(found.columns))
