"""The prompts that `score` sends, from BFCL's files or any other data, each with what its answer should be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurmtune_api.graders import Grader
from slurmtune_api.recipe import Dataset, Reward
from slurmtune_api.results import Metric
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Conversation, Document, Json, Pair, UnusableRowError, calls_of
from slurmtune_trainer.data.formats.openai_rows import to_openai
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.data.sources.dataset import items_of, rows_of
from slurmtune_trainer.data.tokenize.thinking import split_answer
from slurmtune_trainer.metrics import bfcl
from slurmtune_trainer.metrics.bfcl import is_accepted
from slurmtune_trainer.metrics.graders.columns_read import prompting_for
from slurmtune_trainer.metrics.graders.marks import Sample
from slurmtune_trainer.metrics.tool_calls import ParsedCalls, judge


@dataclass(frozen=True)
class Prompt:
    location: str
    messages: list[Json]
    tools: list[Json]
    judge: Callable[[ParsedCalls], dict[Metric, bool]]
    """The call metrics of an answer."""
    sample: Sample
    """With no answer yet."""


def prompts_of(dataset: Dataset, answers: Path | None, graders: Sequence[Grader]) -> Iterator[Prompt]:
    first = next((row for _, row in rows_of(dataset)), {})
    if bfcl.is_answer(first):
        raise InputError("InvalidData", "This file holds BFCL's answers. Give the file of questions.")
    if bfcl.is_question(first) and not (dataset.format or dataset.columns):
        if any(grader.type == "calls" and not grader.reference for grader in graders):
            raise InputError("InvalidGrader", "BFCL accepts several calls for a row, so use exactCalls, not a grader.")
        return _from_bfcl(dataset, answers)
    if answers:
        raise InputError("InvalidData", "--answers is for BFCL's questions, and this data holds none.")
    rewards = [grader for grader in graders if isinstance(grader, Reward)]
    return _from_examples(dataset, prompting_for(rewards) if rewards else None, need_answer=not graders)


def _from_bfcl(dataset: Dataset, answers: Path | None) -> Iterator[Prompt]:
    beside = bfcl.answers_beside(Path(dataset.source))
    for case in bfcl.read_cases(rows_of(dataset), answers or (beside if beside.is_file() else None)):
        if case.tools:
            verdict = partial(judge, reference=case.truth, tools=case.tools, matches=is_accepted)
            yield Prompt(
                case.location, case.messages, case.tools, verdict, Sample(_asked(case.messages), item=case.row)
            )


def _from_examples(dataset: Dataset, prompting: Prompting | None, *, need_answer: bool) -> Iterator[Prompt]:
    """With `prompting`, rows are read as a run with rewards reads them."""
    for location, row, example in items_of(dataset, need_answer=need_answer, prompting=prompting):
        if isinstance(example, Document):
            continue
        conversation = example.continued(example.chosen) if isinstance(example, Pair) else example
        try:
            context, answer = _split(conversation, need_answer, asks_the_last=bool(prompting))
        except UnusableRowError as error:
            print_message(f"{location}: skipped, because {error}.")
            continue
        sent = to_openai(Conversation(context, conversation.tools))["messages"]
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in sent]
        text, calls = (split_answer(answer)[1].strip(), calls_of(answer)) if answer else ("", [])
        # A row with no answer does not say that a call would be false.
        verdict = partial(judge, reference=calls, tools=conversation.tools if answer else [])
        sample = Sample(_asked(context), reference=text, reference_calls=calls, item=row)
        yield Prompt(location, messages, conversation.tools, verdict, sample)


def _split(conversation: Conversation, need_answer: bool, *, asks_the_last: bool) -> tuple[list[Json], Json | None]:
    """The messages to send, and the row's answer to them. It is the turn that a run would ask for."""
    conversation.check_calls()
    messages = conversation.messages
    if asks_the_last and not conversation.is_answered and _asked(messages).strip():
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages, None
    try:
        turn = conversation.eval_turn()
    except UnusableRowError:
        if need_answer or not _asked(messages).strip() or messages[-1]["role"] == "assistant":
            raise
        return messages, None
    return messages[:turn], messages[turn]


def _asked(messages: list[Json]) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == "user"), "")
