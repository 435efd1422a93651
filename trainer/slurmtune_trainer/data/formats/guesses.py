"""Refuses columns that fit no format, with a guess at the `columns` or `template` that would read them."""

import re
from collections.abc import Iterable
from typing import Any

from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.formats.advice import (
    SourceError,
    columns_line,
    listed,
    template_line,
)
from slurmtune_trainer.data.formats.column_roles import OF_EXTRAS, OF_PROMPTS, Role, role_of
from slurmtune_trainer.data.formats.columns import ALIASES, KNOWN_NAMES, Columns
from slurmtune_trainer.data.formats.marks import is_mark
from slurmtune_trainer.data.formats.messages import is_message
from slurmtune_trainer.data.formats.values import lower_case_keys
from slurmtune_trainer.data.formats.vendors import are_bare_turns, is_chat


def no_format_error(row: Columns, needs: tuple[str, ...]) -> SourceError:
    """`needs` are the columns of the format that the user or the task asks for, if any."""
    given, wanted = row.given, row.dataset.format
    if "ground_truth" in given and len(given) == 2 and "id" in given:
        return SourceError("this is a BFCL answer file, which holds no questions. Give those to `slurmtune score`")
    if "function" in given and isinstance(given.get("question"), list):
        return SourceError("this is a BFCL question file, which holds no answers. Give it to `slurmtune score`")
    problem = f"the columns {listed(given)} " + (f"do not fit the format {wanted}" if wanted else "fit no format")
    for name, value in given.items():
        first = value[0] if isinstance(value, list) and value else None
        is_row = isinstance(first, dict) and not is_message(first) and KNOWN_NAMES & lower_case_keys(first).keys()
        if is_row and not with_role(row, given, "question", "answer"):
            return SourceError(f"{problem}. If the rows are inside {name[:30]}, save that list as the whole file")
    if len(given.keys() - with_role(row, given, *OF_EXTRAS)) == 1 and (outer := _wrapper(given)):
        return SourceError(f"{problem}. If each row is inside {outer[:30]}, save only that")
    if not row.need_answer and not any(map(is_chat, given.values())):
        names = _inputs(row, _spare(row), with_role(row, given, "answer", "label")) or ["COLUMN"]
        line = columns_line(row.dataset.columns | {"prompt": names[0]})
        line = line if len(names) == 1 else template_with(row, prompt=prompt_text(row, names))
        return SourceError(f"{problem}. Say what the prompt is, as in {line}")
    rivals = [name for name in with_role(row, given, "answer") if re.fullmatch(r".*([0-9]|[_ ][abAB])", name)]
    if len(rivals) > 1 and not row.is_mapped("completion"):
        advice = "Save the better of each row as chosen and the other as rejected, or choose one with columns"
        return SourceError(f"{problem}. {listed(rivals)} are rival answers. {advice}")
    if "chosen" in needs:
        return no_pair_error(row, problem)
    return SourceError(f"{problem}. Say which is which, as in {guess_setting(row, needs)}")


def _wrapper(given: Json) -> str | None:
    inner = {name: value for name, value in given.items() if isinstance(value, dict)}
    return next((name for name in inner if inner[name].keys() & {"messages", "contents", "conversations"}), None)


def no_pair_error(row: Columns, problem: str) -> SourceError:
    spare = _spare(row)
    worse, better = with_role(row, spare, "worse"), with_role(row, spare, "answer")
    guess = {"chosen": next(iter(better), "COLUMN"), "rejected": next(iter(worse), "COLUMN")}
    missing = {key: name for key, name in guess.items() if not row.has(key)}
    if not (worse or row.has("rejected")):
        return SourceError(f"{problem}. Give each row a column chosen and a column rejected, or name them with columns")
    if not any(map(row.has, ("prompt", "instruction", "input", "messages", "conversations"))):
        missing = dict(zip(["prompt"], _inputs(row, spare, missing.values()), strict=False)) | missing
    return SourceError(f"{problem}. Say which is which, as in {columns_line(row.dataset.columns | missing)}")


def guess_setting(row: Columns, needs: tuple[str, ...]) -> str:
    spare = _spare(row)
    chats = [name for name, value in spare.items() if is_chat(value)]
    chats += [name for name in spare if len(spare) <= 2 and are_bare_turns(spare[name])]
    has_prompt = any(map(row.is_mapped, ("prompt", "instruction", "input")))
    own_prompt = [name for name in spare if name.strip().lower() in ("instruction", "prompt", *ALIASES["prompt"])]
    answer = None if row.is_mapped("completion") else answer_among(row, spare)
    if len(needs) == 1 or (chats and not (needs or own_prompt or has_prompt or answer not in (None, *chats))):
        texts = [name for name in spare if isinstance(spare[name], str) and role_of(name, spare) not in OF_EXTRAS]
        return columns_line(row.dataset.columns | {(needs or ["messages"])[0]: next(iter(chats + texts), "COLUMN")})
    telling = [name for name in spare if role_of(name, spare) not in OF_EXTRAS]
    is_alone = len(telling) == 1 and not (has_prompt or own_prompt or row.is_mapped("completion"))
    if is_alone and (not answer or isinstance(spare[telling[0]], dict)):
        return _guess_from_one(row, telling[0])
    if chats and not (has_prompt or own_prompt) and chats[0] != answer:
        inputs = chats[:1]
    else:
        inputs = [] if has_prompt else _inputs(row, spare, [answer or ""])
    if not (answer or row.is_mapped("completion")):
        rest = [name for name in telling if name not in own_prompt]
        # With no telling names, the prompt comes first and its answer next.
        inputs = [] if has_prompt else own_prompt[:1] or [name for name in rest if name.lower() == "text"] or rest[:1]
        inputs += [] if has_prompt else with_role(row, spare, "option")
        answer = next((name for name in rest if name not in inputs), "COLUMN")
    return setting_for(row, {} if has_prompt else {"prompt": inputs or ["COLUMN"]}, answer)


def _guess_from_one(row: Columns, name: str) -> str:
    value = row.given[name]
    if isinstance(value, dict) and len(value) > 1:  # as in WMT: {"translation": {"de": ..., "en": ...}}
        first, second = list(value)[:2]
        return template_with(row, prompt=f"{{{name}.{first}}}", completion=f"{{{name}.{second}}}")
    return columns_line(row.dataset.columns | {"text": name})


def setting_for(row: Columns, inputs: dict[str, list[str]], answer: str | None) -> str:
    """`columns` where that can say it, and otherwise `template`."""
    names, path = inputs.get("prompt", []), _path_inside(answer or "", row.given.get(answer or ""))
    is_own = names == [row.source_of("prompt")] or names == [row.source_of("instruction")]
    if len(names) <= 1 and not path:
        keys = {"alpaca": ("instruction", "output")}.get(row.dataset.format or "", ("prompt", "completion"))
        guess = {keys[0]: None if is_own and not row.dataset.format else next(iter(names), None), keys[1]: answer}
        return columns_line(row.dataset.columns | {key: name for key, name in guess.items() if name})
    texts = {"prompt": "" if is_own else prompt_text(row, names), "completion": answer and f"{{{answer}{path}}}"}
    return template_with(row, **{key: text for key, text in texts.items() if text})


def _inputs(row: Columns, spare: Json, answers: Iterable[str]) -> list[str]:
    names = [name for name in spare if name not in answers and name.strip().lower() not in ("system", "tools")]
    telling = with_role(row, names, *OF_PROMPTS)
    plain = [name for name in with_role(row, names, "other") if isinstance(spare[name], str) and not is_mark(name)]
    # A label may judge any of the columns, while an answer answers the question.
    if (with_role(row, telling, "question") and not with_role(row, answers, "label")) or "text" in map(
        str.lower, telling
    ):
        return telling
    # In a table of translations, `source` is no extra.
    extras = [name for name in with_role(row, names, "extra") if isinstance(spare[name], str)]
    return [name for name in names if name in telling or name in plain] or extras[-1:]


def answer_among(row: Columns, spare: Json) -> str | None:
    pointers = [name for name, value in spare.items() if isinstance(value, dict) and "ground_truth" in value]
    names = with_role(row, spare, "answer") + pointers or with_role(row, spare, "label")
    # label_text says in words what label says by a number.
    telling = [name for name in names if re.search("text|name|correct", name.lower())]
    return next(iter(telling + [name for name in names if name.lower() in ("label", "answer")] + names), None)


def _path_inside(name: str, value: Any) -> str:
    """To the one answer, where a column holds several that are right, or more than the answer."""
    if isinstance(value, dict):
        key = next((key for key in ("text", "ground_truth") if key in value), None)
        return f".{key}{'[0]' if isinstance(value[key], list) else ''}" if key else ""
    is_several = isinstance(value, list) and name.lower() == "answers" and all(isinstance(one, str) for one in value)
    return "[0]" if is_several else ""


def template_with(row: Columns, **texts: str) -> str:
    return template_line((row.dataset.template.choices() if row.dataset.template else {}) | texts)


def prompt_text(row: Columns, names: list[str]) -> str:
    """Options come last, each after its name, since the answer may be one of those names."""
    options = with_role(row, names, "option")
    others = [f"{{{name}}}" for name in names if name not in options]
    lines = "\n".join(f"{name}{'.' if len(name) == 1 else ':'} {{{name}}}" for name in options)
    return "\n\n".join(filter(None, [*others, lines]))


def with_role(row: Columns, names: Iterable[str], *roles: Role) -> list[str]:
    return [name for name in names if role_of(name, row.given) in roles]


def _spare(row: Columns) -> Json:
    """The columns that the user has given no role."""
    chosen = {row.sources[key] for key in row.mapped} | (row.used_sources if row.dataset.template else set())
    given = {name: value for name, value in row.given.items() if name.strip().lower() not in row.ignored}
    return {name: value for name, value in given.items() if name not in chosen}
