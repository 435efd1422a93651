"""Measure the tool calls of a model behind an OpenAI-compatible server.

The metrics are those of a run's evaluation. SOURCE may also be one of BFCL's question files.
The server's key, if it needs one, comes from OPENAI_API_KEY.
"""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import track

from slurmtune_cli.output import print_result
from slurmtune_cli.source import add_source_arguments, dataset_of
from slurmtune_trainer.core.errors import InputError

if TYPE_CHECKING:
    from slurmtune_cli.prompts import Prompt
    from slurmtune_cli.server import Answer, ToolCallClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--url", required=True, help="the server's address, ending in /v1")
    parser.add_argument("--model", required=True, metavar="NAME", help="what the server calls the model or adapter")
    parser.add_argument("--answers", type=Path, metavar="FILE", help="BFCL's answers (default: in possible_answer/)")
    for name, default, meaning in (
        ("--prompts", None, "ask only the first N rows that offer tools (default: all)"),
        ("--max-new-tokens", 1024, "the longest answer (default: %(default)s)"),
        ("--concurrency", 4, "requests at a time (default: %(default)s)"),
        ("--timeout", 300, "seconds to wait for one answer (default: %(default)s)"),
    ):
        parser.add_argument(name, type=_positive, default=default, metavar="N", help=meaning)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**9:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to 999999999")
    return int(text)


def execute(arguments: argparse.Namespace) -> int:
    from slurmtune_cli.prompts import prompts_of
    from slurmtune_cli.server import Server, ToolCallClient

    with closing(Server(arguments.url, arguments.model, arguments.timeout)) as server:
        dataset = dataset_of(arguments)
        # All rows are read first, so that a broken one costs no requests.
        prompts = list(islice(prompts_of(dataset, arguments.answers), arguments.prompts))
        if not prompts:
            raise InputError("InvalidData", "The data has no usable row that offers tools. Use data that does.")
        answers = _ask_all(ToolCallClient(server, arguments.max_new_tokens), prompts, arguments.concurrency)
    _warn(answers)
    print_result(_scores(prompts, answers), arguments.output)
    return 0


def _ask_all(client: ToolCallClient, prompts: list[Prompt], concurrency: int) -> list[Answer]:
    def ask(prompt: Prompt) -> Answer:
        return client.ask(prompt.messages, prompt.tools, prompt.location)

    first = ask(prompts[0])  # alone, so that a wrong key or name is sent once
    pool = ThreadPoolExecutor(concurrency)
    try:
        rest = [pool.submit(ask, prompt) for prompt in prompts[1:]]
        console, hidden = Console(stderr=True), not sys.stderr.isatty()
        for done in track(as_completed(rest), "Asking", len(rest), console=console, transient=True, disable=hidden):
            done.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [first, *(done.result() for done in rest)]


def _warn(answers: list[Answer]) -> None:
    if in_text := sum(answer.in_text for answer in answers):
        print(
            f"{in_text} of {len(answers)} answers had their calls in content, and were judged from there. "
            "Other clients will miss those calls: check the server's tool parser.",
            file=sys.stderr,
        )
    if capped := sum(answer.capped for answer in answers):
        print(f"{capped} of {len(answers)} answers were cut off. Raise --max-new-tokens.", file=sys.stderr)


def _scores(prompts: list[Prompt], answers: list[Answer]) -> dict[str, Any]:
    from slurmtune_trainer.metrics.tool_calls import call_metrics

    metrics = call_metrics([prompt.judge(answer.parsed) for prompt, answer in zip(prompts, answers, strict=True)])
    return {
        **{metric: estimate.value for metric, estimate in metrics.items()},
        "prompts": len(prompts),
        "samples": {metric: estimate.samples for metric, estimate in metrics.items()},
        "intervals": {metric: estimate.interval for metric, estimate in metrics.items()},
        "cappedAnswers": sum(answer.capped for answer in answers),
    }
