"""Refuses a row of which a format would leave out something that matters, with the line that would keep it."""

from collections.abc import Iterable
from typing import Any

from slurmtune_trainer.data.examples import Conversation, Document, Example, Json, Pair
from slurmtune_trainer.data.formats.advice import (
    SourceError,
    columns_line,
    format_line,
    ignore_line,
    listed,
)
from slurmtune_trainer.data.formats.column_roles import OF_EXTRAS, OF_PROMPTS, Role, role_of
from slurmtune_trainer.data.formats.columns import ALIASES, Columns
from slurmtune_trainer.data.formats.guesses import (
    answer_among,
    guess_setting,
    prompt_text,
    setting_for,
    template_with,
    with_role,
)
from slurmtune_trainer.data.formats.prompts import holds_messages
from slurmtune_trainer.data.formats.values import holds_nothing, words_of


def check_unused(row: Columns, unused: Json, example: Example, format: str) -> None:
    """For a format that was only detected. `unused` are the columns that hold something and were not read."""
    if isinstance(example, Document):
        return _check_beside_text(row, unused)
    roles = {name: role_of(name, row.given) for name in unused}
    if all(role in ("id", "extra", "label", "other", "worse") for role in roles.values()):
        return None
    messages = example.prompt + example.chosen + example.rejected if isinstance(example, Pair) else example.messages
    lost = {name: role for name, role in roles.items() if _is_lost(unused[name], role, messages)}
    has_columns = isinstance(example, Conversation) and format not in ("messages", "sharegpt")
    is_unanswered = isinstance(example, Conversation) and [one["role"] for one in messages[-1:]] != ["assistant"]
    if names := [name for name in lost if lost[name] in OF_PROMPTS]:
        # With a prompt and an answer to spare, the row fits two formats.
        is_twofold = any(name.lower() in ("completion", *ALIASES["completion"]) for name in lost)
        is_twofold &= all(lost[name] == "question" for name in names)
        line = format_line(format) if is_twofold or format == "xlam" else _prompt_advice(row, names, format)
    elif not row.is_mapped("system") and (names := [name for name in lost if lost[name] == "system"]):
        line = template_with(row, system=prompt_text(row, [*filter(None, [row.source_of("system")]), *names]))
    elif names := [name for name in lost if _fills_gap(row, lost[name], format)][:1]:
        line = columns_line({lost[names[0]]: names[0]})
    elif not row.uses_answer:
        return None
    elif has_columns and (names := [name for name in lost if lost[name] == "calls"]):
        problem = f"the format {format} would leave out {names[0]}. Put calls in an assistant message's tool_calls"
        raise SourceError(f"{problem}. {_or_ignore(row, names)}")
    elif has_columns and (names := [name for name in lost if name.strip().lower() in ALIASES["completion"]]):
        source = row.source_of("output" if format == "alpaca" else "completion")
        problem = f"{source} and {names[0]} could each be the completion"
        raise SourceError(f"{problem}. Choose, as in {columns_line({'completion': source or names[0]})}")
    elif has_columns and not row.is_filled("reasoning") and (names := [n for n in lost if lost[n] == "thinking"]):
        line = columns_line({"reasoning": names[0]})
    elif is_unanswered and not _has_answer(messages) and (answer := answer_among(row, unused)):
        names, line = [answer], setting_for(row, {}, answer)
    else:
        return None
    raise SourceError(f"the format {format} would leave out {listed(names)}. Write {line}. {_or_ignore(row, names)}")


def check_nested(row: Columns) -> None:
    if names := list(row.left_out.doubtful):
        raise SourceError(
            f"a message has {listed(names)}, which may change what is learned and is not understood. Mark an answer "
            "that is not to be learned with weight 0, and put calls in tool_calls. To leave it out, write "
            + ignore_line([*row.dataset.ignore, *names])
        )


def check_obeyed(row: Columns, format: str) -> None:
    # One mapping may serve a run of sft and a run of dpo.
    of_other_task = {"chosen", "rejected", "completion", "output"} if row.mapped >= {"chosen", "rejected"} else set()
    for key in sorted(row.mapped - row.taken - of_other_task):
        if not holds_nothing(row.values.get(key)):
            setting = "columns" if key in map(str.lower, row.dataset.columns) else "template"
            problem = f"{setting} gives the {key}, for which the format {format} has no place"
            raise SourceError(f"{problem}. Remove it, or also give a prompt and a completion")


def of_prompts(row: Columns, names: Iterable[str]) -> list[str]:
    return with_role(row, names, "system", *OF_PROMPTS)


def _check_beside_text(row: Columns, unused: Json) -> None:
    names = [name for name in unused if role_of(name, row.given) not in OF_EXTRAS and words_of(name) != ["title"]]
    if not names:
        return
    problem, as_text = f"only text would be learned, without {listed(names)}", format_line("text")
    if {"parent_id", "role"} <= row.values.keys():
        advice = "Each row is one message: join those of a thread into a column messages"
        raise SourceError(f"{problem}. {advice}. To learn the text itself, write {as_text}")
    raise SourceError(
        f"{problem}. To learn an answer, write {guess_setting(row, ())}. To learn the text itself, write {as_text}"
    )


def _fills_gap(row: Columns, role: Role, format: str) -> bool:
    has_place = role == "tools" or (role == "history" and format in ("alpaca", "completion"))
    return has_place and not row.is_filled(role)


def _has_answer(messages: list[Json]) -> bool:
    return any(message["role"] == "assistant" and "weight" not in message for message in messages)


def _is_lost(value: Any, role: Role, messages: list[Json]) -> bool:
    """Many data sets repeat a message in a column, or keep the whole row there as one text."""
    if role == "option":
        return not all(_is_among(str(option), messages[:-1] or messages) for option in _options(value))
    if value == "[]":
        return False
    if not isinstance(value, str):
        return isinstance(value, dict | list) or role == "answer"
    asked = next((message["content"] for message in messages if message["role"] == "user"), "")
    opening = _squeezed(asked.strip().partition("\n")[0])
    is_rendering = role in OF_PROMPTS and opening and opening in _squeezed(value)
    return not (is_rendering or _is_among(value, messages))


def _options(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_among(text: str, messages: list[Json]) -> bool:
    part = _squeezed(text)
    wholes = (_squeezed(message.get(field, "")) for message in messages for field in ("content", "reasoning_content"))
    # A short text, such as the option "2", may stand in a question by chance.
    return any(part in whole if len(part) > 12 else part == whole for whole in wholes)


def _squeezed(text: str) -> str:
    return " ".join(text.split())


def _or_ignore(row: Columns, names: list[str]) -> str:
    roles = [role_of(name, row.given) for name in names]
    alike = [name for name in row.unused() if role_of(name, row.given) in roles and name not in names]
    return f"If it is not needed, write {ignore_line([*row.dataset.ignore, *names, *alike])}"


def _prompt_advice(row: Columns, names: list[str], format: str) -> str:
    # A column that is empty in this row, such as a fifth option, belongs there too.
    unused = row.unused()
    names = [n for n in with_role(row, unused, *OF_PROMPTS) if n in names or role_of(n, row.given) == "option"]
    keys = [key for key in ("instruction", "prompt", *ALIASES["prompt"], "input", "context") if key in row.taken]
    own = [row.sources[key] for key in keys if row.sources.get(key)]
    if own and all(isinstance(row.given[name], str) and not holds_messages(row.given[name]) for name in own[:1]):
        return template_with(row, prompt=prompt_text(row, own + names))
    if all(role_of(name, row.given) == "question" for name in names):
        return format_line(format)
    return template_with(row, system=prompt_text(row, [*filter(None, [row.source_of("system")]), *names]))
