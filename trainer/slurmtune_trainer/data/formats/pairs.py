"""Preference rows, in the shapes of OpenAI, TRL, LLaMA-Factory and Anthropic's hh-rlhf."""

import re

from slurmtune_trainer.data.examples import Json, MalformedRowError, Pair
from slurmtune_trainer.data.formats.columns import cell, is_filled
from slurmtune_trainer.data.formats.hermes import parse_tags
from slurmtune_trainer.data.formats.messages import read_messages, turn
from slurmtune_trainer.data.formats.prompts import common_prefix, holds_messages, read_answer, read_prompt, with_system
from slurmtune_trainer.data.formats.tools import read_tools

_PROMPT_COLUMNS = ("conversations", "messages", "instruction", "prompt", "input")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_NO_PROMPT = "the pair has no prompt: there is no such column, and chosen and rejected do not begin alike"

_Parts = tuple[list[Json], list[Json], list[Json]]


def read_pair(row: Json) -> Pair:
    if isinstance(request := row.get("input"), dict):  # OpenAI's
        row = row | {"input": None, "prompt": request.get("messages"), "tools": request.get("tools", row.get("tools"))}
    prompt, chosen, rejected = _parts(row)
    if not (chosen and rejected):
        raise MalformedRowError("chosen and rejected must each hold an answer")
    parts, tools = parse_tags([with_system(row, prompt), chosen, rejected], read_tools(cell(row, "tools")))
    return Pair(parts[0], parts[1], parts[2], tools)


def _parts(row: Json) -> _Parts:
    better, worse = cell(row, "chosen"), cell(row, "rejected")
    as_json = holds_messages(better, worse)
    prompt = _explicit_prompt(row, as_json)
    if isinstance(better, str) and isinstance(worse, str) and not as_json:
        opening = prompt[0]["content"] if len(prompt) == 1 else ""
        if len(prompt) <= 1 and _is_transcript(opening + better) and _is_transcript(opening + worse):
            return _split_messages(_transcript(opening + better), _transcript(opening + worse))
        if not prompt:
            return _split_texts(better, worse)
    chosen, rejected = read_answer(better, "chosen", as_json=as_json), read_answer(worse, "rejected", as_json=as_json)
    if not prompt or (chosen and chosen[:1] == rejected[:1] and chosen[0]["role"] in ("system", "user")):
        # The answers repeat the prompt, though often without its system message.
        shared, chosen, rejected = _split_messages(chosen, rejected)
        system = [message for message in prompt[:1] if message["role"] == "system" != shared[0]["role"]]
        return system + shared, chosen, rejected
    # A conversation that also serves for supervised training ends in an answer of its own.
    if prompt[-1]["role"] == "assistant" and not is_filled(row, "prompt"):
        prompt = prompt[:-1]
    return prompt, chosen, rejected


def _explicit_prompt(row: Json, as_json: bool) -> list[Json]:
    column = next((column for column in _PROMPT_COLUMNS if is_filled(row, column)), None)
    if column in ("conversations", "messages"):
        return read_messages(cell(row, column), column)
    return read_prompt(row, column, as_json=as_json and holds_messages(cell(row, column))) if column else []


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
