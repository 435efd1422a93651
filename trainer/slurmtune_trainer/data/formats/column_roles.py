"""What a column probably is, by its name. These guesses only word refusals: nothing is trained on a guess."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

from slurmtune_trainer.data.formats.values import words_of

Role = Literal[
    "id",
    "extra",
    "system",
    "history",
    "tools",
    "calls",
    "question",
    "passage",
    "option",
    "thinking",
    "worse",
    "answer",
    "label",
    "other",
]
OF_PROMPTS: tuple[Role, ...] = ("question", "passage", "option")
OF_EXTRAS: tuple[Role, ...] = ("id", "extra")

_ALONE: dict[Role, str] = {
    "system": "(system|sys|developer)( ?(prompt|message|msg|instructions?|text|content))?",
    "history": "(chat|conversation|dialog|dialogue|message) history|(past|previous|prior) (messages|turns)",
    "tools": "(available|allowed) (tools|functions)|(tool|function) (definitions|schemas|specs|list)",
    "calls": "(tool|function) calls?",
    "question": "prompt|question|query|problem|instructions?|inputs?",
    "option": "(option|choice|ending|candidate|alternative)s?( [a-j])?|answer [a-j]|op[a-e]|sol|"
    "(mc|answer) (option|choice)s",
    "thinking": r"(\w+ )?co ?t|chain of thought|thoughts?|think|(reasoning|thinking) (trace|process|steps|trajectory)",
    "answer": "a|sql|code",
}
_LAST_WORD: dict[Role, str] = {
    "id": "ids?|uu?id|guid|idx|index|hash|unnamed|level|no|nr|number",
    "extra": "url|uri|link|source|origin|date|time|timestamp|at|created|updated|year|lang|language|licen[cs]e|author|"
    "meta|metadata|info|split|dump|path|file|filename|count|length|len|tokens|version|dataset|subset|model|generator|"
    "score|start|end|page",
    "passage": "passages?|paragraphs?|documents?|articles?|story|contexts?|evidence|table|schema|premise|hypothesis|"
    "sentence|background|facts|support",
}
_ANY_WORD: dict[Role, str] = {
    "worse": "bad|worse|wrong|incorrect|rejected|distractor|negative|loser?|losing|dispreferred",
    "answer": "answers?|response|reply|completion|outputs?|targets?|tgt|assistant|solution|summary|highlights|"
    "translation|truth|expected|reference|ideal|gold|generation|prediction|good|better|chosen|preferred|winner|winning|positive",
    "label": "labels?|class|category|sentiment|intent|tags?|emotion|topic",
}


@lru_cache(4096)
def _role_of(name: str) -> Role:
    words = words_of(name) or [""]
    for patterns, texts in ((_ALONE, [" ".join(words)]), (_LAST_WORD, words[-1:]), (_ANY_WORD, words)):
        for role, pattern in patterns.items():
            if any(re.fullmatch(pattern, text) for text in texts):
                return role
    return "passage" if words in (["text"], ["body"], ["content"]) else "other"


def role_of(name: str, beside: Collection[str]) -> Role:
    """A column named A is an answer beside Q, and an option beside B."""
    if len(name) == 1 and name.lower() in "abcdefghij" and {"a", "b"} <= {other.lower() for other in beside}:
        return "option"
    return _role_of(name)
