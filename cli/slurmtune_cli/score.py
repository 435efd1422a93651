"""Measure a model behind an OpenAI-compatible server.

The metrics and the graders are those of a run's evaluation. SOURCE may also be one of BFCL's question files.
The server's key, if it needs one, comes from OPENAI_API_KEY.
"""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track

from slurmtune_api.graders import Grader
from slurmtune_cli.grader_options import add_grader_arguments, graders_of
from slurmtune_cli.output import print_message, print_result
from slurmtune_cli.source import add_source_arguments, dataset_of
from slurmtune_trainer.core.errors import InputError

if TYPE_CHECKING:
    from slurmtune_cli.prompts import Prompt
    from slurmtune_cli.server import Answer, Server
    from slurmtune_trainer.metrics.graders.marks import Sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--url", required=True, help="the server's address, ending in /v1")
    parser.add_argument("--model", required=True, metavar="NAME", help="what the server calls the model or adapter")
    parser.add_argument("--key-variable", metavar="NAME", help="the variable with its key (default: OPENAI_API_KEY)")
    add_grader_arguments(parser)
    parser.add_argument("--answers", type=Path, metavar="FILE", help="BFCL's answers (default: in possible_answer/)")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path("slurmtune-runs/.cache"),
        metavar="DIR",
        help="where a judge's marks are kept (default: %(default)s)",
    )
    for name, default, meaning in (
        ("--prompts", None, "ask only the first N rows (default: all)"),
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
    from slurmtune_cli.score_result import ScoreResult
    from slurmtune_cli.server import Server
    from slurmtune_trainer.metrics.graders import grading

    graders = graders_of(arguments)
    keys = [name for name in (arguments.key_variable, *(grader.key_variable for grader in graders)) if name]
    key_variable = arguments.key_variable or _default_key_variable(arguments.url, graders)
    server = Server(arguments.url, arguments.model, key_variable, arguments.timeout, arguments.max_new_tokens)
    with closing(server):
        # All rows are read and all graders tried first, so that a broken one costs no requests.
        prompts = list(islice(prompts_of(dataset_of(arguments), arguments.answers, graders), arguments.prompts))
        if not prompts:
            advice = "Use rows with a prompt and an answer, or add --grader to mark answers without one."
            raise InputError("InvalidData", f"The data has no row with a prompt that can be scored. {advice}")
        for grader in graders:
            for warning in grading.check(grader, [one.sample for one in prompts], arguments.cache, lambda: None, keys):
                print_message(warning)
        answers = _ask_all(server, prompts, arguments.concurrency)
    samples = list(map(_answered, prompts, answers))
    marks = {grader.name: grading.grade(grader, samples, arguments.cache, lambda: None, keys) for grader in graders}
    result = ScoreResult(prompts, answers, marks)
    for warning in result.warnings():
        print_message(warning)
    print_result(result.fields(), arguments.output)
    return int(result.has_too_many_failed_marks)


def _default_key_variable(url: str, graders: list[Grader]) -> str | None:
    """None if that key is a judge's on another server, which this one must not see."""
    from slurmtune_cli.server import origin_of
    from slurmtune_trainer.metrics.chat_client import KEY_VARIABLE

    owners = {origin_of(one.url) for one in graders if one.url and one.key_variable in (None, KEY_VARIABLE)}
    return None if owners and origin_of(url) not in owners else KEY_VARIABLE


def _ask_all(server: Server, prompts: list[Prompt], concurrency: int) -> list[Answer]:
    def ask(prompt: Prompt) -> Answer:
        return server.ask(prompt.messages, prompt.tools, prompt.location)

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


def _answered(prompt: Prompt, answer: Answer) -> Sample:
    calls = [call if isinstance(call, dict) else {} for call in answer.parsed.calls or [{}] * answer.parsed.attempted]
    return replace(prompt.sample, output_text=answer.text, output_tools=calls)
