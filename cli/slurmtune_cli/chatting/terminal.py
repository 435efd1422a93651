"""Shows a conversation. Only answers go to standard output."""

import sys
from contextlib import suppress

from slurmtune_api.text import escape_controls
from slurmtune_cli.chatting.conversation import Conversation
from slurmtune_cli.output import print_message, print_result, print_text
from slurmtune_trainer.core.errors import StageError


def answer_once(conversation: Conversation, text: str, output: str | None) -> None:
    def show(delta: str) -> None:
        if not output:
            print(escape_controls(delta), end="", flush=True)

    reply = conversation.ask(text, show)
    if output:
        fields = {"content": reply.content, "toolCalls": reply.tool_calls, "finishReason": reply.finish_reason}
        print_result(fields, output)
    else:
        calls = [f"{call['name']}({call['arguments']})" for call in reply.tool_calls]
        print_text("\n".join([""] * bool(reply.content) + calls))
    if reply.finish_reason == "length":
        sys.stdout.flush()
        print_message("The answer was cut off by --max-new-tokens, or by the model's context.")


def converse(conversation: Conversation, output: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() its editing and history)
    print_message("Ctrl-D ends. /clear starts a new conversation, and Ctrl-C stops an answer.")
    while (line := _read_line()) is not None:
        if line == "/clear":
            conversation.turns.clear()
        elif line:
            try:
                answer_once(conversation, line, output)
            except KeyboardInterrupt:
                print_message("\nStopped.")
            except StageError as error:
                print_message(f"slurmtune: {error}")


def _read_line() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        print("> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except (EOFError, KeyboardInterrupt):
        print_message("")
        return None
