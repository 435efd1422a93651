"""What every format becomes at the door: a conversation, a pair of answers to one, or plain text.

Messages have OpenAI's shape, with arguments as objects. They stay JSON throughout: an Arrow struct would fill absent
keys with nulls, and force one type on each argument.
"""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]


@dataclass(frozen=True)
class Pair:
    """Two ways to go on from one prompt."""

    prompt: list[Json]
    chosen: list[Json]
    rejected: list[Json]
    tools: list[Json]

    def continued(self, answer: list[Json]) -> Conversation:
        """Earlier answers in the prompt are context only."""
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in self.prompt]
        return Conversation(context + answer, self.tools)


@dataclass(frozen=True)
class Document:
    text: str


Example = Conversation | Pair | Document


class MalformedRowError(Exception):
    """The row is not what its format says. The message names fields but quotes no content: reports are public."""


class UnusableRowError(Exception):
    """The row is well formed, but this run cannot learn from it. It is skipped and counted."""


class TooLongError(UnusableRowError):
    """Found before all of the text was tokenised."""

    def __init__(self, at_least: int) -> None:
        super().__init__(f"it has at least {at_least} tokens")
        self.at_least = at_least


def calls_of(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]
