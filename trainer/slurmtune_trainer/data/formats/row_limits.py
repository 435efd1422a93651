"""Limits on a row's size and nesting depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slurmtune_trainer.data.examples import MalformedRowError

# The longest novels have 10 million characters, and real tool schemas fewer than 20 levels.
MAX_ROW_CHARACTERS = 32_000_000
MAX_DEPTH = 100


def check_size(characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise MalformedRowError(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")


def check_depth(value: Any, its_json: str, field: str) -> None:
    # Counting brackets spares most rows the walk.
    if its_json.count("[") + its_json.count("{") <= MAX_DEPTH:
        return
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise _too_deep(field)


@contextmanager
def parser_limits(field: str) -> Iterator[None]:
    """Python's JSON parser has limits of its own, which it meets before ours can be checked."""
    try:
        yield
    except RecursionError as error:
        raise _too_deep(field) from error
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise MalformedRowError(f"{field} has a number with thousands of digits") from error


def _too_deep(field: str) -> MalformedRowError:
    return MalformedRowError(f"{field} is nested too deeply: the limit is {MAX_DEPTH} levels")
