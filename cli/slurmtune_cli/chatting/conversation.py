"""A conversation with whatever answers OpenAI's chat requests in chunks."""

from collections.abc import Callable
from dataclasses import dataclass, field

from slurmtune_api.base import Json

Answerer = Callable[[Json, Callable[[Json], None]], None]
"""Takes a request, and passes each chunk of the answer to the function."""


@dataclass
class Reply:
    content: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    """Each has a name, and its arguments as JSON text."""
    finish_reason: str | None = None

    def add(self, chunk: Json) -> str:
        """Returns the new text."""
        if not chunk.get("choices"):
            return ""
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {"content": choice.get("text")}
        for call in delta.get("tool_calls") or []:
            self.tool_calls += [{"name": "", "arguments": ""} for _ in range(len(self.tool_calls), call["index"] + 1)]
            for part in ("name", "arguments"):
                self.tool_calls[call["index"]][part] += call.get("function", {}).get(part) or ""
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self.content += (text := str(delta.get("content") or ""))
        return text


@dataclass
class Conversation:
    answerer: Answerer
    settings: Json
    """Fields of every request."""
    system: str | None = None
    completes_text: bool = False
    """A pretrained model knows no turns, and only goes on with the text."""
    turns: list[Json] = field(default_factory=list)

    def ask(self, text: str, on_text: Callable[[str], None]) -> Reply:
        """A question that gets no whole answer is forgotten."""
        turns, reply = [*self.turns, {"role": "user", "content": text}], Reply()
        opening = [{"role": "system", "content": self.system}] if self.system else []
        question: Json = {"prompt": text} if self.completes_text else {"messages": opening + turns}
        self.answerer(self.settings | question, lambda chunk: on_text(reply.add(chunk)))
        # No tool runs here, and a call with no result is a conversation that no model was trained on.
        self.turns = [] if reply.tool_calls else [*turns, {"role": "assistant", "content": reply.content}]
        return reply
