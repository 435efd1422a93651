"""The prompts that `score` sends, from BFCL's files or any other data, each with the grader for its answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurmtune_api.recipe import Dataset
from slurmtune_api.results import Metric
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.examples import Conversation, Document, Json, Pair, UnusableRowError, calls_of
from slurmtune_trainer.data.formats.openai_rows import to_openai
from slurmtune_trainer.data.sources.dataset import examples_of, rows_of
from slurmtune_trainer.metrics import bfcl
from slurmtune_trainer.metrics.bfcl import is_accepted
from slurmtune_trainer.metrics.tool_calls import ParsedCalls, judge


@dataclass(frozen=True)
class Prompt:
    location: str
    messages: list[Json]
    tools: list[Json]
    judge: Callable[[ParsedCalls], dict[Metric, bool]]


def prompts_of(dataset: Dataset, answers: Path | None) -> Iterator[Prompt]:
    """Only rows that offer tools: no call metric applies to the others."""
    first = next((row for _, row in rows_of(dataset)), {})
    if bfcl.is_answer(first):
        raise InputError("InvalidData", "This file holds BFCL's answers. Give the file of questions.")
    if bfcl.is_question(first) and not (dataset.format or dataset.columns):
        return _from_bfcl(dataset, answers)
    if answers:
        raise InputError("InvalidData", "--answers is for BFCL's questions, and this data holds none.")
    return _from_examples(dataset)


def _from_bfcl(dataset: Dataset, answers: Path | None) -> Iterator[Prompt]:
    beside = bfcl.answers_beside(Path(dataset.source))
    for case in bfcl.read_cases(rows_of(dataset), answers or (beside if beside.is_file() else None)):
        if case.tools:
            verdict = partial(judge, reference=case.truth, tools=case.tools, matches=is_accepted)
            yield Prompt(case.location, case.messages, case.tools, verdict)


def _from_examples(dataset: Dataset) -> Iterator[Prompt]:
    for location, example in examples_of(dataset):
        if isinstance(example, Document) or not example.tools:
            continue
        conversation = example.continued(example.chosen) if isinstance(example, Pair) else example
        try:
            conversation.check_calls()
            turn = conversation.eval_turn()
        except UnusableRowError as error:
            print_message(f"{location}: skipped, because {error}.")
            continue
        verdict = partial(judge, reference=calls_of(conversation.messages[turn]), tools=conversation.tools)
        sent = to_openai(Conversation(conversation.messages[:turn], conversation.tools))["messages"]
        messages = [{key: value for key, value in message.items() if key != "weight"} for message in sent]
        yield Prompt(location, messages, conversation.tools, verdict)
