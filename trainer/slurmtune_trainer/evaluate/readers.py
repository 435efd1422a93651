"""Chooses how a model's answers are read as calls."""

import json
import logging
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.conversation import Json
from slurmtune_trainer.data.store import CallSyntax, Question
from slurmtune_trainer.evaluate.calls import Reader, Reading, is_exact, read_hermes, read_json_list

log = logging.getLogger(__name__)
_MISTRAL_MARK = "[TOOL_CALLS]"


def choose_reader(
    syntax: CallSyntax, tokenizer: PreTrainedTokenizerBase, stop_token: str, questions: Sequence[Question]
) -> Reader | None:
    """For a model's own syntax, the reader that gets the right calls out of the most reference answers."""
    if syntax != "native":
        return read_hermes if syntax == "hermes" else read_json_list
    candidates: list[Reader] = [read_hermes, _read_mistral]
    if getattr(tokenizer, "response_template", None):
        # Coercing arguments to their declared types comes last. It is right only for a syntax that has no types.
        candidates += [partial(_read_by_template, tokenizer, stop_token, coerce) for coerce in (False, True)]
    examples = [question for question in questions if question.calls]
    if not examples:
        return candidates[-1] if len(candidates) > 2 else read_hermes

    def matches(read: Reader) -> int:
        return sum(is_exact(read(q.reference.removesuffix(stop_token), q.tools).calls, q.calls) for q in examples)

    if matches(best := max(candidates, key=matches)):
        return best
    log.warning("No parser fits this model's calls, so they are not scored. data.toolFormat: json has one.")
    return None


def _read_mistral(answer: str, _tools: list[Json]) -> Reading:
    _, mark, rest = answer.partition(_MISTRAL_MARK)
    try:
        return Reading(True, [{key: value for key, value in call.items() if key != "id"} for call in json.loads(rest)])
    except (ValueError, TypeError, AttributeError):
        return Reading(bool(mark), [])


def _read_by_template(
    tokenizer: PreTrainedTokenizerBase, stop_token: str, coerce: bool, answer: str, tools: list[Json]
) -> Reading:
    answer = answer.removeprefix("<|python_tag|>").removesuffix("<|eom_id|>")  # Llama's other way to frame a call
    try:
        message = tokenizer.parse_response(answer + stop_token, prefix="", tools=[*tools] if coerce else None)
        calls = [call["function"] for call in message.get("tool_calls") or []]
    except (ValueError, TypeError, KeyError, AttributeError):
        return Reading(True, [])
    return Reading(bool(calls), calls)
