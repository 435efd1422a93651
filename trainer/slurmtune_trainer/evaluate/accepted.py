"""Comparing calls with BFCL's ground truth, where each argument has a list of accepted values."""

from typing import Any

from networkx import Graph, bipartite

from slurmtune_trainer.data.conversation import Json
from slurmtune_trainer.evaluate.calls import is_exact

_OMITTED = ""


def is_accepted(calls: list[Any], truth: list[Json]) -> bool:
    """Each call has an entry of its own. Taking the first that fits could use up the only one that fits another."""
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
    # BFCL lists choices for the arguments and for one level of objects in them. Anything deeper stands for itself.
    fits = _equal if nested else _argument_fits
    return all(
        any(fits(given[key], choice) for choice in _values(choices)) if key in given else _OMITTED in choices
        for key, choices in accepted.items()
    )


def _values(choices: list[Any]) -> list[Any]:
    """Among strings, the mark of an optional argument is also a value."""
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
