"""Preference rows, in the shapes of OpenAI, TRL, LLaMA-Factory, ms-swift and Anthropic's hh-rlhf."""

import re

from slurmtune_trainer.data.examples import Conversation, Json, MalformedRowError, Pair
from slurmtune_trainer.data.formats.columns import Columns
from slurmtune_trainer.data.formats.hermes import parse_tags
from slurmtune_trainer.data.formats.messages import read_messages, turn
from slurmtune_trainer.data.formats.prompts import common_prefix, holds_messages, read_answer, read_prompt, with_system
from slurmtune_trainer.data.formats.tools import read_tools

_PROMPT_COLUMNS = ("conversations", "messages", "instruction", "prompt", "input")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_NO_PROMPT = "the pair has no prompt: there is no such column, and chosen and rejected do not begin alike"

_Parts = tuple[list[Json], list[Json], list[Json]]


def read_pair(row: Columns) -> Pair:
    prompt, chosen, rejected = _parts(row)
    return _pair(row, with_system(row, prompt), chosen, rejected, read_tools(row.take("tools"), row.left_out))


def with_rejected(row: Columns, conversation: Conversation) -> Pair:
    """The chosen answer is all that follows the conversation's last user message."""
    messages = conversation.messages
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1) + 1
    rejected = read_answer(row, "rejected", as_messages=holds_messages(row.peek("rejected")))
    # It may repeat the prompt.
    asked = [index for index, message in enumerate(rejected) if message["role"] == "user"]
    if asked and rejected[asked[-1]] not in messages[:start]:
        raise MalformedRowError("the rejected messages answer another prompt")
    rejected = rejected[max(asked, default=-1) + 1 :]
    return _pair(row, messages[:start], messages[start:], rejected, conversation.tools)


def _pair(row: Columns, prompt: list[Json], chosen: list[Json], rejected: list[Json], tools: list[Json]) -> Pair:
    if not (chosen and rejected):
        raise MalformedRowError("chosen and rejected must each hold an answer")
    parts, tools = parse_tags([prompt, chosen, rejected], tools, row.left_out)
    return Pair(parts[0], parts[1], parts[2], tools)


def _parts(row: Columns) -> _Parts:
    better, worse = row.take("chosen"), row.take("rejected")
    as_messages = holds_messages(better, worse)
    prompt = _explicit_prompt(row, as_messages)
    if isinstance(better, str) and isinstance(worse, str) and not as_messages:
        opening = prompt[0]["content"] if len(prompt) == 1 else ""
        if len(prompt) <= 1 and _is_transcript(opening + better) and _is_transcript(opening + worse):
            return _split_messages(_transcript(opening + better), _transcript(opening + worse))
        if not prompt:
            return _split_texts(better, worse)
    chosen, rejected = (read_answer(row, column, as_messages=as_messages) for column in ("chosen", "rejected"))
    if not prompt or (chosen and chosen[:1] == rejected[:1] and chosen[0]["role"] in ("system", "user")):
        # The answers repeat the prompt, though often without its system message.
        shared, chosen, rejected = _split_messages(chosen, rejected)
        system = [message for message in prompt[:1] if message["role"] == "system" != shared[0]["role"]]
        # A prompt that the user has chosen replaces the one that the answers repeat.
        if "prompt" in row.mapped and len(asked := [one for one in shared if one["role"] != "system"]) == 1:
            shared = [one for one in shared if one not in asked] + [one for one in prompt if one["role"] != "system"]
        return system + shared, chosen, rejected
    # A conversation that also serves for supervised training ends in an answer of its own.
    if prompt[-1]["role"] == "assistant" and not row.is_filled("prompt"):
        prompt = prompt[:-1]
    return prompt, chosen, rejected


def _explicit_prompt(row: Columns, as_messages: bool) -> list[Json]:
    chosen = [column for column in _PROMPT_COLUMNS[:-1] if row.is_mapped(column)]
    column = next(filter(row.is_filled, [*chosen, *_PROMPT_COLUMNS]), None)
    if column in ("conversations", "messages"):
        return read_messages(row.take(column), column, row.left_out)
    return read_prompt(row, column, as_messages=as_messages and holds_messages(row.peek(column))) if column else []


def _split_messages(chosen: list[Json], rejected: list[Json]) -> _Parts:
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared:
        raise MalformedRowError(_NO_PROMPT)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _split_texts(chosen: str, rejected: str) -> _Parts:
    """Takes the common prefix as the prompt, like TRL's `extract_prompt`, but never splits a word."""
    shared = common_prefix(chosen, rejected)
    end = max(shared.rfind(" "), shared.rfind("\n"))
    end = end if end > 0 else len(shared)
    if not shared[:end].strip():
        raise MalformedRowError(_NO_PROMPT)
    return [turn("user", shared[:end])], [turn("assistant", chosen[end:])], [turn("assistant", rejected[end:])]


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def _transcript(text: str) -> list[Json]:
    pieces = _SPEAKER.split(text)[1:]
    speakers = ("user" if speaker == "Human" else "assistant" for speaker in pieces[::2])
    return [turn(role, words) for role, words in zip(speakers, pieces[1::2], strict=True)]
