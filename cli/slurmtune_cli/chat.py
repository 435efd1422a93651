"""Talk to a run's result, which is loaded on this machine, or to an endpoint.

It uses the chat template and the stop tokens of training, and the system prompt and tools that the run's rows shared.
With MESSAGE, or with input from a pipe, it prints one answer and ends.
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from slurmtune_api.base import Json
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_cli import references
from slurmtune_cli.chatting.conversation import Answerer, Conversation
from slurmtune_cli.chatting.endpoint import EndpointModel
from slurmtune_cli.chatting.terminal import answer_once, converse
from slurmtune_cli.cluster import connection
from slurmtune_cli.cluster.base import KINDS
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.results import Result
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import InputError

if TYPE_CHECKING:
    from slurmtune_cli.chatting.habits import Habits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help=f"{references.ANY_RUN}; or an endpoint")
    message = parser.add_argument("message", metavar="[MESSAGE]", help="default: standard input, or a conversation")
    message.required = False  # with nargs="?", argparse would refuse one that comes after a flag
    parser.add_argument("--system", metavar="TEXT", help="the system prompt; '' for none (default: that of the rows)")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of tools (default: those of the rows)")
    parser.add_argument("--step", type=int, metavar="N", help="the snapshot of that step, also while the run trains")
    parser.add_argument("--model", metavar="NAME", help="which of an endpoint's models (default: the first)")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="default: 0, as in scoring")
    parser.add_argument("--max-new-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    parser.add_argument("--trust-remote-code", action="store_true", help="run a model's own code on this machine")
    references.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not (0 <= arguments.temperature <= 2 and arguments.max_new_tokens > 0):
        raise InputError("InvalidArguments", "--temperature takes 0 to 2, and --max-new-tokens at least 1")
    tools = _read_tools(arguments.tools) if arguments.tools else None
    subject, message = _find(arguments), _message(arguments)
    if isinstance(subject, FineTuneEndpoint):
        answerer, habits = _open_endpoint(subject, arguments)
    else:
        answerer, habits = _open_result(subject, arguments, tools)
    _say_habits(habits, has_system=arguments.system is not None, has_tools=tools is not None)
    settings: Json = {"temperature": arguments.temperature, "max_tokens": arguments.max_new_tokens}
    settings |= {"tools": offered} if (offered := habits.tools if tools is None else tools) else {}
    system = habits.system if arguments.system is None else arguments.system
    conversation = Conversation(answerer, settings, system, habits.completes_text)
    if message is None:
        converse(conversation, arguments.output)
    else:
        answer_once(conversation, message, arguments.output)
    return 0


def _find(arguments: argparse.Namespace) -> Result | FineTuneEndpoint:
    if result := references.local_result(arguments.name, arguments):
        return result
    cluster = connection.connect(arguments)
    if "@" not in arguments.name and isinstance(found := cluster.find(arguments.name, *KINDS), FineTuneEndpoint):
        return found
    return references.cluster_result(arguments.name, cluster)


def _message(arguments: argparse.Namespace) -> str | None:
    """None for a conversation."""
    if arguments.message is None and sys.stdin.isatty():
        return None
    try:
        text: str = sys.stdin.read().strip() if arguments.message is None else arguments.message
        text.encode()
    except UnicodeError:
        raise InputError("InvalidArguments", "the message is not UTF-8 text") from None
    if not text.strip():
        raise InputError("InvalidArguments", "the message is empty. Give it as an argument, or pipe it in")
    return text


def _read_tools(file: Path) -> list[Json]:
    from slurmtune_trainer.data.examples import MalformedRowError
    from slurmtune_trainer.data.formats.tools import read_tools

    try:
        return read_tools(json.loads(file.read_bytes()))
    except (OSError, ValueError, MalformedRowError) as error:
        raise InputError("InvalidArguments", f"{file} must hold a JSON list of tools: {error}") from None


def _open_result(result: Result, arguments: argparse.Namespace, tools: list[Json] | None) -> tuple[Answerer, Habits]:
    from slurmtune_cli.chatting.habits import read_habits

    if arguments.model:
        raise InputError("InvalidArguments", f"--model is for an endpoint, and {result.name} is a run")
    prepared, habits = read_habits(result)
    if not prepared.recipe.trains:
        raise InputError(
            "InvalidArguments", f"{result.name} has the task {prepared.recipe.task}, which trains no model"
        )
    if prepared.recipe.model.trust_remote_code and not arguments.trust_remote_code:
        raise InputError(
            "InvalidArguments", "this model would run its own code here. Allow it with --trust-remote-code"
        )
    from slurmtune_cli.chatting.local_model import LocalModel, gpus_for
    from slurmtune_cli.chatting.weights import model_files_of

    gpus = gpus_for(prepared)
    files = model_files_of(result, prepared, arguments.step, arguments.root.absolute() / ".cache")
    step = "" if arguments.step is None else f", step {arguments.step},"
    print_message(f"Loading {result.folder}{step} on {'GPUs' if gpus > 1 else 'the GPU' if gpus else 'the CPU'}")
    return LocalModel(files, prepared, gpus, has_tools=bool(tools or habits.tools)), habits


def _open_endpoint(endpoint: FineTuneEndpoint, arguments: argparse.Namespace) -> tuple[Answerer, Habits]:
    from slurmtune_cli.chatting.habits import Habits, read_habits

    if arguments.step is not None:
        raise InputError("InvalidArguments", f"--step is for a run, and {arguments.name} is an endpoint")
    model, habits = EndpointModel(connection.connect(arguments), endpoint, arguments.model), Habits()
    if model.files and (served := endpoint.status.work.served.get(model.name)):
        with suppress(CommandError):
            _, habits = read_habits(Result(model.name, model.files, served.folder))
    print_message(f"Asking {model.name} at the endpoint {endpoint.metadata.name}")
    return model, habits


def _say_habits(habits: Habits, *, has_system: bool, has_tools: bool) -> None:
    if habits.system and not has_system:
        print_message(f"System prompt, as in the run's rows: {habits.system[:200]}{'...' * (len(habits.system) > 200)}")
    if habits.has_other_systems and not has_system:
        print_message("The run's rows had system prompts that differ. Give one with --system.")
    if habits.tools and not has_tools:
        print_message(f"Tools, as in the run's rows: {', '.join(tool['function']['name'] for tool in habits.tools)}")
    if habits.has_other_tools and not has_tools:
        print_message("The run's rows had many tools. Offer some with --tools.")
    if habits.prompt_template:
        print_message(f"The run's prompts had the form {habits.prompt_template[:200]!r}.")
    if habits.completes_text:
        print_message("The model was pretrained, so it goes on with your text.")
