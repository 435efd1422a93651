"""Collects the fields inside one row that nothing has read.

The readers of messages, parts, calls and tools take each field that they use out of a copy, and hand in the rest. So a
field that no reader knows is named without anyone having thought of it.
"""

import re
from collections.abc import Collection

from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.formats.values import holds_nothing

# What else a field could be: a say in whether an answer is learned, a call, or more of the message's content.
_OF_ANSWERS = re.compile(r"weight|loss|mask|train|label|skip|ignore|score|rating|reward|call|tool|function|recipient")
_OF_CONTENT = frozenset({"content", "value", "text", "parts", "context", "documents", "attachments", "files"})


class LeftOut:
    def __init__(self, ignored: Collection[str] = (), dropped: Collection[str] = ()) -> None:
        """Nothing is said of `ignored` fields. `dropped` ones are also kept from the reader of messages."""
        self.names: list[str] = []
        self.doubtful: dict[str, None] = {}
        """Fields whose loss would probably change what is learned."""
        self.dropped = dropped
        self._ignored = ignored

    def add(self, holder: str, rest: Json, role: str | None = None) -> None:
        """`role` is that of the message that `holder` is, or is a part of."""
        for name, value in rest.items():
            if holds_nothing(value) or name.lower() in self._ignored:
                continue
            self.names.append(f"{holder}.{name}")
            if role and (name in _OF_CONTENT or (role == "assistant" and _may_matter_in_answer(name, value))):
                self.doubtful[name] = None


def _may_matter_in_answer(name: str, value: object) -> bool:
    if isinstance(value, bool) or value in ("true", "false", "True", "False"):
        return name not in ("thinking", "reasoning")
    return bool(_OF_ANSWERS.search(name.lower())) and not name.lower().endswith("id")
