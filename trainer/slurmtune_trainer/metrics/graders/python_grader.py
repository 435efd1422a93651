"""The code of a Python grader, and the arguments that it gets."""

import json
import tokenize
from contextlib import suppress
from pathlib import Path

from slurmtune_api.base import Json
from slurmtune_trainer.metrics.graders.local_imports import local_imports
from slurmtune_trainer.metrics.graders.marks import GraderError, Sample
from slurmtune_trainer.metrics.tool_calls import parse_json


def program_of(source: str) -> Json:
    """It holds all the code that decides a mark, but for installed packages."""
    if not source.startswith("/"):
        return {"kind": "python", "code": source, "path": None, "imports": {}}
    path = Path(source.strip())
    try:
        with tokenize.open(path) as file:
            code = file.read()
        return {"kind": "python", "code": code, "path": str(path), "imports": local_imports(code, path.parent)}
    except (OSError, ValueError, SyntaxError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no Python file"
        raise GraderError(f"its source {str(path)[:200]} cannot be read ({cause})") from error


def arguments_of(sample: Sample) -> list[Json]:
    """`sample` and `item`, as OpenAI's graders get them. `prompt` and `reference` are our own additions."""
    output_json = None
    with suppress(ValueError):
        output_json = parse_json(sample.output_text)
    calls = [call for call in sample.output_tools if isinstance(call, dict) and "name" in call]
    fields = {
        "output_text": sample.output_text,
        "output_json": output_json,
        "output_tools": [_as_openai(call, number) for number, call in enumerate(calls, 1)],
        "prompt": sample.prompt,
        "reference": sample.reference,
    }
    return [fields, sample.item]


def _as_openai(call: Json, number: int) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call.get("arguments"), ensure_ascii=False)}
    return {"id": f"call{number:05}", "type": "function", "function": function}
