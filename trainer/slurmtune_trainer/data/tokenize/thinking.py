"""An answer's thinking: where a row keeps it, and the marks that models put around it."""

import re
from typing import Literal, NamedTuple

from slurmtune_trainer.data.examples import Conversation, Document, Example, Json

Reasoning = Literal["template", "inline", "drop"]


class Marks(NamedTuple):
    opening: str
    closing: str
    padding: str = ""
    """What the model writes on each side of the thinking, and twice after the closing mark."""

    def close(self, thinking: str) -> str:
        return f"{thinking}{self.padding if thinking else ''}{self.closing}{self.padding * 2}"

    def around(self, thinking: str) -> str:
        return f"{self.opening}{self.padding}{self.close(thinking)}"


THINK_TAGS = Marks("<think>", "</think>", "\n")
MARKS = (
    Marks("<|channel>thought\n", "<channel|>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("<seed:think>", "</seed:think>"),
    THINK_TAGS,
)
OPENING = "|".join(re.escape(marks.opening) for marks in MARKS)
CLOSING = "|".join(re.escape(marks.closing) for marks in MARKS)
_PREFILL = re.compile(rf"(?:(?:(?:{OPENING})\s*)?(?P<closing>{CLOSING})|{OPENING})\s*\Z")


class Prefill(NamedTuple):
    """The thinking marks that a generation prompt ends with."""

    text: str
    is_closed: bool

    @property
    def is_open(self) -> bool:
        return bool(self.text) and not self.is_closed


def prefill_of(prompt: str) -> Prefill:
    found = _PREFILL.search(prompt[-64:])
    return Prefill(found[0], bool(found["closing"])) if found else Prefill("", False)


def split_inline(content: str) -> tuple[str, str]:
    """The thinking that stands in think tags before a text, and that text."""
    before, closing, text = content.partition(THINK_TAGS.closing)
    if closing and before.lstrip().startswith(THINK_TAGS.opening):
        return before.lstrip().removeprefix(THINK_TAGS.opening).strip(), text.lstrip()
    # A model whose prompt opens the tag writes only the closing one, on a line of its own.
    if closing and before.endswith("\n") and THINK_TAGS.opening not in before:
        return before.strip(), text.lstrip()
    return "", content


def split_answer(message: Json) -> tuple[str, str]:
    """A message's thinking, from its field or its think tags, and its text."""
    if message["role"] != "assistant":
        return "", message["content"]
    inline, text = split_inline(message["content"])
    field = message.get("reasoning_content", "").strip()
    return f"{field}\n\n{inline}" if field and inline and field != inline else field or inline, text


def without_thinking(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "reasoning_content"} | {
        "content": split_answer(message)[1]
    }


def thinks(example: Example) -> bool:
    """Whether any answer has thinking."""
    if isinstance(example, Document):
        return False
    messages = example.messages if isinstance(example, Conversation) else example.chosen + example.rejected
    return any(split_answer(message)[0] for message in messages)
