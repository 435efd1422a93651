"""The examples that every row format is parsed into: a conversation, a preference pair, or plain text.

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

    def trained_turns(self) -> list[int]:
        """The indices of the assistant messages that count toward the loss."""
        turns = [turn for turn, message in enumerate(self.messages) if turn and _is_trained(message)]
        if not any(message["content"].strip() for message in self.messages if message["role"] != "assistant"):
            raise UnusableRowError("its prompt is empty")
        if not turns:
            raise UnusableRowError("it has no assistant answer after a prompt")
        return turns

    def eval_turn(self) -> int:
        """The turn to generate in evaluation: the first tool call, which says most about a model, or else the last."""
        turns = self.trained_turns()
        return next((turn for turn in turns if calls_of(self.messages[turn])), turns[-1])

    @property
    def is_answered(self) -> bool:
        """Whether it ends with an answer that could be learned."""
        return bool(self.messages) and _is_trained(self.messages[-1])

    def check_calls(self) -> None:
        offered = {tool["function"]["name"] for tool in self.tools}
        if any(call["name"] not in offered for message in self.messages for call in calls_of(message)):
            raise UnusableRowError("it calls a tool that it does not offer")


@dataclass(frozen=True)
class Pair:
    """A preference pair: a chosen and a rejected answer to one prompt."""

    prompt: list[Json]
    chosen: list[Json]
    rejected: list[Json]
    tools: list[Json]

    def continued(self, answer: list[Json]) -> Conversation:
        """The prompt followed by `answer`. Assistant turns in the prompt are masked out of the loss."""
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
    """Raised from a prefix of the text, so the length is a lower bound."""

    def __init__(self, at_least: int) -> None:
        super().__init__(f"it has at least {at_least} tokens")
        self.at_least = at_least


def calls_of(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]


def _is_trained(message: Json) -> bool:
    has_answer = bool(message["content"].strip() or calls_of(message))
    return message["role"] == "assistant" and message.get("weight") != 0 and has_answer
