"""Chooses the tool-call parser for a model's answers."""

import json
import logging
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.examples import Json
from slurmtune_trainer.data.store import CallSyntax, EvalPrompt
from slurmtune_trainer.metrics.tool_calls import CallParser, ParsedCalls, is_exact, parse_hermes, parse_json_list

log = logging.getLogger(__name__)
_MISTRAL_MARK = "[TOOL_CALLS]"


def choose_parser(
    syntax: CallSyntax, tokenizer: PreTrainedTokenizerBase, stop_token: str, questions: Sequence[EvalPrompt]
) -> CallParser | None:
    """For a model's own syntax, the parser that gets the right calls out of the most reference answers."""
    if syntax != "native":
        return parse_hermes if syntax == "hermes" else parse_json_list
    candidates: list[CallParser] = [parse_hermes, _parse_mistral]
    if getattr(tokenizer, "response_template", None):
        # Coercing arguments to their declared types comes last. It is right only for a syntax that has no types.
        candidates += [partial(_parse_by_template, tokenizer, stop_token, coerce) for coerce in (False, True)]
    examples = [question for question in questions if question.calls]
    if not examples:
        return candidates[-1] if len(candidates) > 2 else parse_hermes

    def matches(parse: CallParser) -> int:
        return sum(is_exact(parse(q.reference.removesuffix(stop_token), q.tools).calls, q.calls) for q in examples)

    if matches(best := max(candidates, key=matches)):
        return best
    log.warning("No parser fits this model's calls, so they are not scored. data.toolFormat: json has one.")
    return None


def _parse_mistral(answer: str, _tools: list[Json]) -> ParsedCalls:
    _, mark, rest = answer.partition(_MISTRAL_MARK)
    try:
        calls = [{key: value for key, value in call.items() if key != "id"} for call in json.loads(rest)]
    except (ValueError, TypeError, AttributeError):
        return ParsedCalls(bool(mark), [])
    return ParsedCalls(True, calls)


def _parse_by_template(
    tokenizer: PreTrainedTokenizerBase, stop_token: str, coerce: bool, answer: str, tools: list[Json]
) -> ParsedCalls:
    answer = answer.removeprefix("<|python_tag|>").removesuffix("<|eom_id|>")  # Llama's other way to frame a call
    try:
        message = tokenizer.parse_response(answer + stop_token, prefix="", tools=[*tools] if coerce else None)
        calls = [call["function"] for call in message.get("tool_calls") or []]
    except (ValueError, TypeError, KeyError, AttributeError):
        return ParsedCalls(True, [])
    return ParsedCalls(bool(calls), calls)
