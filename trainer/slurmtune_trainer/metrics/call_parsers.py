"""Reads a generated answer: chooses the parser for its tool calls, and tells its text from its thinking."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.examples import Conversation, Json, UnusableRowError
from slurmtune_trainer.data.store import CallSyntax, EvalPrompt
from slurmtune_trainer.data.tokenize.chat_template import TEMPLATE_ERRORS, ChatTemplate
from slurmtune_trainer.data.tokenize.encoder import Encoder
from slurmtune_trainer.data.tokenize.thinking import CLOSING, OPENING, prefill_of
from slurmtune_trainer.metrics.call_syntaxes import PARSERS
from slurmtune_trainer.metrics.tool_calls import CallParser, ParsedCalls, is_exact, parse_hermes, parse_json_list

log = logging.getLogger(__name__)
# gpt-oss, Muse and Inkling write an answer as several messages, each with a header that says whom it is for.
_CHANNEL = re.compile(
    r"(?P<header>.*?(?:<\|message\|>|<\|content_(?!model_end)\w+\|>))"
    r"(?P<body>.*?)(?:<\|(?:end|eom|eot|call|return|end_message)\|>|\Z)",
    re.DOTALL,
)
_CHANNEL_MARKS = ("<|message|>", "<|content_text|>")
_STARTS_A_HEADER = re.compile(r"\s*(?:<\||to=|t?o?\Z)")
_FOR_THINKING = re.compile(r"<\|channel\|>analysis|to=self\b|<\|content_thinking\|>")
_FOR_A_TOOL = re.compile(r"to=(?!(?:user|commentary|self)<)|<\|content_invoke")
_NAMES_AN_END = re.compile(r"end.?of.?(?:text|turn|sentence)|\beo[stm](?:\b|_id)|im_end", re.IGNORECASE)
_OPENS_THINKING = re.compile(rf"\s*(?:{OPENING})")
# The second call tells apart the parsers that differ only in how they read strings and types.
_PROBE_TYPES = {"count": "integer", "code": "string", "note": "string"}
_PROBE_ARGUMENTS: list[Json] = [{"count": 2}, {"count": 2, "code": "7", "note": 'It\'s in "C:\\new".\n'}]


def choose_parser(
    syntax: CallSyntax,
    tokenizer: PreTrainedTokenizerBase,
    stop_token: str,
    questions: Sequence[EvalPrompt],
    template_variables: Json | None = None,
) -> CallParser | None:
    """For a model's own syntax, the parser that gets the right calls out of the most reference answers."""
    if syntax != "native":
        return partial(_parse_text, parse_hermes if syntax == "hermes" else parse_json_list, tokenizer, stop_token)
    candidates = list(PARSERS.values())
    if getattr(tokenizer, "response_template", None):
        # Coercing arguments to their declared types comes last. It is right only for a syntax that has no types.
        candidates += [partial(_parse_by_template, tokenizer, stop_token, coerce) for coerce in (False, True)]
    examples = [question for question in questions if question.calls]
    examples += _probes(ChatTemplate(tokenizer, template_variables or {}))
    if not examples:
        return parse_hermes

    def matches(parse: CallParser) -> int:
        return sum(is_exact(parse(q.reference.removesuffix(stop_token), q.tools).calls, q.calls) for q in examples)

    if matches(best := max(candidates, key=matches)):
        return best
    log.warning("No parser fits this model's calls, so they are not scored. data.toolFormat: json has one.")
    return None


def answer_text(text: str, tokenizer: PreTrainedTokenizerBase, stop_token: str, prompt: str = "") -> str:
    """What a generated answer says to the user: no thinking, channel marks or end tokens."""
    return thinking_and_text(text, tokenizer, stop_token, prompt)[1]


def thinking_and_text(
    text: str, tokenizer: PreTrainedTokenizerBase, stop_token: str, prompt: str = ""
) -> tuple[str, str]:
    """Only `prompt` can tell that an answer which was cut off is still in the thinking that the prompt opened."""
    thoughts, text = split_channels(_without_end(text, tokenizer, stop_token), tokenizer)
    before, *after = re.split(CLOSING, text, maxsplit=1)
    opening = _OPENS_THINKING.match(before)
    if after or opening or prefill_of(prompt).is_open:
        thoughts.append(before[opening.end() if opening else 0 :])
        text = "".join(after)
    return "\n".join(thoughts).strip(), text.strip()


def split_channels(text: str, tokenizer: PreTrainedTokenizerBase) -> tuple[list[str], str]:
    """The messages that hold thinking, and the text for the user."""
    if not any(mark in str(tokenizer.chat_template) for mark in _CHANNEL_MARKS):
        return [], text
    messages = [(found["header"], found["body"]) for found in _CHANNEL.finditer(text)]
    if not (messages or _STARTS_A_HEADER.match(text)):  # as a model that has not learned the format writes
        return [], text
    spoken = [body for header, body in messages if not (_FOR_THINKING.search(header) or _FOR_A_TOOL.search(header))]
    return [body for header, body in messages if _FOR_THINKING.search(header)], "\n".join(spoken)


def _without_end(text: str, tokenizer: PreTrainedTokenizerBase, stop_token: str) -> str:
    endings, text = (stop_token, *_endings(tokenizer)), text.rstrip()
    while ending := next((ending for ending in endings if text.endswith(ending)), None):
        text = text.removesuffix(ending).rstrip()
    return text


@lru_cache(maxsize=4)
def _endings(tokenizer: PreTrainedTokenizerBase) -> tuple[str, ...]:
    """What may end a generation. Other special tokens, such as labels, are part of an answer."""
    source = str(tokenizer.chat_template)
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    endings = [one for one in special if (one in source and one != "</tool_call>") or _NAMES_AN_END.search(one)]
    # A template may also end a turn with plain text.
    with suppress(*TEMPLATE_ERRORS, ValueError):  # it needs variables, or there is no template
        endings += ChatTemplate(tokenizer, {}).after_answer().split()[:1]
    return tuple(filter(str.strip, [*endings, str(tokenizer.eos_token or "")]))


def _parse_text(
    parse: CallParser, tokenizer: PreTrainedTokenizerBase, stop_token: str, answer: str, tools: list[Json]
) -> ParsedCalls:
    """For calls that are written as an answer's text."""
    return parse(answer_text(answer, tokenizer, stop_token), tools)


def _parse_by_template(
    tokenizer: PreTrainedTokenizerBase, stop_token: str, coerce: bool, answer: str, tools: list[Json]
) -> ParsedCalls:
    try:
        message = tokenizer.parse_response(answer + stop_token, prefix="", tools=[*tools] if coerce else None)
        calls = [call["function"] for call in message.get("tool_calls") or []]
    except (ValueError, TypeError, KeyError, AttributeError):
        return ParsedCalls(True, [])
    return ParsedCalls(bool(calls), calls)


def _probes(template: ChatTemplate) -> list[EvalPrompt]:
    """Calls as the template writes them, for when there are few references, or none."""
    properties = {name: {"type": kind, "description": "A value."} for name, kind in _PROBE_TYPES.items()}
    function = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": properties}}
    probes = []
    for arguments in _PROBE_ARGUMENTS:
        call = {"type": "function", "id": "call00001", "function": {"name": "add", "arguments": arguments}}
        messages: list[Json] = [
            {"role": "user", "content": "Add it."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            row = Encoder(template).encode(Conversation(messages, [{"type": "function", "function": function}]))
        except (UnusableRowError, *TEMPLATE_ERRORS):
            continue
        probes += [row.question] if row.question else []
    return probes
