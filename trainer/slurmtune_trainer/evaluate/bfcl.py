"""The single-turn question and answer files of the Berkeley Function Calling Leaderboard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurmtune_trainer.data.conversation import Json, MalformedRowError
from slurmtune_trainer.data.readers import PlacedRow, read_rows
from slurmtune_trainer.data.tools import read_tools
from slurmtune_trainer.errors import InputError
from slurmtune_trainer.evaluate.accepted import lists_choices


@dataclass(frozen=True)
class Case:
    place: str
    messages: list[Json]
    tools: list[Json]
    truth: list[Json]
    """Calls whose arguments each list their accepted values. Empty where no call is needed."""


def is_question(row: Json) -> bool:
    return "id" in row and isinstance(row.get("question"), list)


def is_answer(row: Json) -> bool:
    return row.keys() == {"id", "ground_truth"}


def answers_beside(questions: Path) -> Path:
    return questions.parent / "possible_answer" / questions.name


def read_cases(rows: Iterable[PlacedRow], answers: Path | None) -> Iterator[Case]:
    truths = _read_truths(answers) if answers else {}
    for place, row in rows:
        try:
            messages, tools = _messages(row), list(map(_without_any, read_tools(row.get("function"))))
        except MalformedRowError as error:
            raise InputError("InvalidData", f"{error}. Fix or remove this row.", location=place) from error
        name = str(row["id"])
        # Only the id says that no call is right. A missing answer must not.
        if name not in truths and "irrelevance" not in name:
            lack = f"{answers} has no answer to {name}" if answers else "its answers are not in possible_answer/"
            raise InputError("InvalidData", f"{lack}. Name the file that has them with --answers.", location=place)
        yield Case(place, messages, tools, _truth(*truths[name]) if name in truths else [])


def _messages(row: Json) -> list[Json]:
    if not is_question(row):
        raise MalformedRowError("a BFCL question needs an id, and a list under question")
    turns = row["question"]
    if turns and all(isinstance(turn, list) for turn in turns):
        if len(turns) > 1:
            raise InputError("InvalidData", "BFCL's multi-turn files need its own harness. Use a single-turn file.")
        turns = turns[0]
    if not turns or not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns):
        raise MalformedRowError("question must list messages, each with a role and content")
    # A chat template may drop a role that it does not know, and say nothing.
    if any(turn["role"] not in ("system", "user", "assistant", "tool") for turn in turns):
        raise MalformedRowError("a role must be system, user, assistant or tool")
    return list(turns)


def _without_any(value: Any) -> Any:
    """JSON Schema allows any type by naming none."""
    if not isinstance(value, dict):
        return value
    return {key: _without_any(child) for key, child in value.items() if (key, child) != ("type", "any")}


def _read_truths(path: Path) -> dict[str, tuple[str, Any]]:
    if not path.is_file():
        raise InputError("DatasetNotFound", f"{path} is not a file. Check --answers.")
    truths: dict[str, tuple[str, Any]] = {}
    for place, row in read_rows(path, str(path)):
        if not {"id", "ground_truth"} <= row.keys():
            raise InputError("InvalidData", "a BFCL answer needs id and ground_truth.", location=place)
        if truths.setdefault(str(row["id"]), (place, row["ground_truth"]))[1] != row["ground_truth"]:
            raise InputError("InvalidData", f"{row['id']} has two different answers. Remove one.", location=place)
    return truths


def _truth(place: str, entries: Any) -> list[Json]:
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and len(entry) == 1 and all(map(lists_choices, entry.values())) for entry in entries
    ):
        shape = "[{tool: {argument: [accepted values]}}]"
        raise InputError("InvalidData", f"ground_truth must have the shape {shape}.", location=place)
    return [{"name": name, "arguments": arguments} for entry in entries for name, arguments in entry.items()]
