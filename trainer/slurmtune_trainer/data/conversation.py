"""The one type that every format becomes at the door."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """OpenAI's shape, with arguments as objects.

    It stays JSON throughout: an Arrow struct would fill absent keys with nulls, and force one type on each argument.
    """

    messages: list[Json]
    tools: list[Json]


class MalformedRowError(Exception):
    """The row is not what its format says. The message names fields but quotes no content: reports are public."""


class UnusableRowError(Exception):
    """The row is well formed, but this run cannot learn from it. It is skipped and counted."""


def calls_of(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]
