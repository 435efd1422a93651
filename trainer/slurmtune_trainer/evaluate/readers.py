"""Chooses how a model's answers are read as calls."""

import json
import logging
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from slurmtune_trainer.data.store import CallSyntax, Question
from slurmtune_trainer.evaluate.calls import Reader, Reading, is_exact, read_hermes, read_json_list

log = logging.getLogger(__name__)
_MISTRAL_MARK = "[TOOL_CALLS]"


def choose_reader(
    syntax: CallSyntax, tokenizer: PreTrainedTokenizerBase, stop_token: str, questions: Sequence[Question]
) -> Reader | None:
    """For a model's own syntax, the first reader that gets the right calls out of a reference answer."""
    if syntax != "native":
        return read_hermes if syntax == "hermes" else read_json_list
    candidates: list[Reader] = [read_hermes, _read_mistral]
    if getattr(tokenizer, "response_template", None):
        candidates.append(partial(_read_by_template, tokenizer, stop_token))
    examples = [question for question in questions if question.calls]
    if not examples:
        return candidates[-1] if len(candidates) > 2 else read_hermes
    for read in candidates:
        if any(is_exact(read(example.reference.removesuffix(stop_token)).calls, example.calls) for example in examples):
            return read
    log.warning("No parser fits this model's calls, so they are not scored. data.toolFormat: json has one.")
    return None


def _read_mistral(answer: str) -> Reading:
    _, mark, rest = answer.partition(_MISTRAL_MARK)
    try:
        calls = json.loads(rest)
        return Reading(True, [{key: value for key, value in call.items() if key != "id"} for call in calls])
    except (ValueError, TypeError, AttributeError):
        return Reading(bool(mark), [])


def _read_by_template(tokenizer: PreTrainedTokenizerBase, stop_token: str, answer: str) -> Reading:
    try:
        # No `tools=`: given them, the parser would coerce arguments to their declared types.
        message = tokenizer.parse_response(answer + stop_token, prefix="")
        calls = [call["function"] for call in message.get("tool_calls") or []]
    except (ValueError, TypeError, KeyError, AttributeError):
        return Reading(True, [])
    return Reading(bool(calls), calls)
