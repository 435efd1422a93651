"""Write any supported data as OpenAI-style JSON Lines on standard output."""

import argparse
import json
import os
import sys

from slurmtune_api.text import escape_controls
from slurmtune_cli.source import add_source_arguments, dataset_of

add_arguments = add_source_arguments


def execute(arguments: argparse.Namespace) -> int:
    from slurmtune_trainer.data.formats.openai_rows import to_openai
    from slurmtune_trainer.data.sources.dataset import examples_of

    is_terminal = sys.stdout.isatty()
    try:
        for _, example in examples_of(dataset_of(arguments)):
            line = json.dumps(to_openai(example), ensure_ascii=False)
            # As bytes, so that the locale cannot change the encoding.
            sys.stdout.buffer.write((escape_controls(line) if is_terminal else line).encode() + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
