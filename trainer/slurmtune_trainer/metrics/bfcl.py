"""The single-turn question and answer files of the Berkeley Function Calling Leaderboard."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from networkx import Graph, bipartite

from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Json, MalformedRowError
from slurmtune_trainer.data.formats.tools import read_tools
from slurmtune_trainer.data.sources.readers import LocatedRow, read_rows
from slurmtune_trainer.metrics.tool_calls import is_exact

_OMITTED = ""


@dataclass(frozen=True)
class Case:
    location: str
    messages: list[Json]
    tools: list[Json]
    truth: list[Json]
    """Calls whose arguments each list their accepted values. Empty where no call is needed."""
    row: Json


def is_question(row: Json) -> bool:
    return "id" in row and isinstance(row.get("question"), list)


def is_answer(row: Json) -> bool:
    return row.keys() == {"id", "ground_truth"}


def answers_beside(questions: Path) -> Path:
    return questions.parent / "possible_answer" / questions.name


def read_cases(rows: Iterable[LocatedRow], answers: Path | None) -> Iterator[Case]:
    truths = _read_truths(answers) if answers else {}
    for location, row in rows:
        try:
            messages, tools = _messages(row), list(map(_without_any, read_tools(row.get("function"))))
        except MalformedRowError as error:
            raise InputError("InvalidData", f"{error}. Fix or remove this row.", location=location) from error
        name = str(row["id"])
        # Only the id says that no call is right. A missing answer must not.
        if name not in truths and "irrelevance" not in name:
            lack = f"{answers} has no answer to {name}" if answers else "its answers are not in possible_answer/"
            raise InputError("InvalidData", f"{lack}. Name the file that has them with --answers.", location=location)
        yield Case(location, messages, tools, _truth(*truths[name]) if name in truths else [], row)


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
    for location, row in read_rows(path, str(path)):
        if not {"id", "ground_truth"} <= row.keys():
            raise InputError("InvalidData", "a BFCL answer needs id and ground_truth.", location=location)
        if truths.setdefault(str(row["id"]), (location, row["ground_truth"]))[1] != row["ground_truth"]:
            raise InputError("InvalidData", f"{row['id']} has two different answers. Remove one.", location=location)
    return truths


def _truth(location: str, entries: Any) -> list[Json]:
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and len(entry) == 1 and all(map(lists_choices, entry.values())) for entry in entries
    ):
        shape = "[{tool: {argument: [accepted values]}}]"
        raise InputError("InvalidData", f"ground_truth must have the shape {shape}.", location=location)
    return [{"name": name, "arguments": arguments} for entry in entries for name, arguments in entry.items()]


def is_accepted(calls: list[Any], truth: list[Json]) -> bool:
    """A bipartite matching of calls to entries. A greedy one could use up the only entry that fits another call."""
    if len(calls) != len(truth):
        return False
    fits = Graph()
    fits.add_nodes_from(range(2 * len(calls)))
    for left, call in enumerate(calls):
        fits.add_edges_from((left, right) for right, entry in enumerate(truth, len(calls)) if _call_fits(call, entry))
    return len(bipartite.maximum_matching(fits, top_nodes=range(len(calls)))) == len(fits)


def lists_choices(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(choices, list) for choices in value.values())


def _call_fits(call: Any, entry: Json) -> bool:
    return (
        isinstance(call, dict)
        and call.keys() == {"name", "arguments"}
        and call["name"] == entry["name"]
        and _object_fits(call["arguments"], entry["arguments"], nested=False)
    )


def _object_fits(given: Any, accepted: Json, *, nested: bool) -> bool:
    if not isinstance(given, dict) or given.keys() - accepted.keys():
        return False
    # BFCL lists choices for the arguments and for one level of objects in them. Anything deeper is a literal.
    fits = _equal if nested else _argument_fits
    return all(
        any(fits(given[key], choice) for choice in _values(choices)) if key in given else _OMITTED in choices
        for key, choices in accepted.items()
    )


def _values(choices: list[Any]) -> list[Any]:
    """Among strings, the "" that marks an optional argument is also a value."""
    if all(isinstance(choice, str) for choice in choices):
        return choices
    return [choice for choice in choices if choice != _OMITTED]


def _argument_fits(given: Any, choice: Any) -> bool:
    if lists_choices(choice):
        return _object_fits(given, choice, nested=True)
    if isinstance(given, list) and isinstance(choice, list):
        return len(given) == len(choice) and all(map(_argument_fits, given, choice))
    return _equal(given, choice)


def _equal(given: Any, choice: Any) -> bool:
    return is_exact([given], [choice])
