"""The code of a Python grader, and the arguments that it gets."""

import ast
import json
import tokenize
from contextlib import suppress
from pathlib import Path

from slurmtune_api.base import Json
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
        return {"kind": "python", "code": code, "path": str(path), "imports": _local_imports(code, path.parent)}
    except (OSError, ValueError, SyntaxError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no Python file"
        raise GraderError(f"its source {str(path)[:200]} cannot be read ({cause})") from error


def _local_imports(code: str, folder: Path) -> dict[str, str]:
    """The text of the modules beside a grader's file that it imports, so that an edit to one is noticed."""
    found: dict[str, str] = {}
    pending = [code]
    while pending:
        for name in _imported_names(pending.pop()):
            for path in [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")]:
                if (key := str(path.relative_to(folder))) not in found:
                    found[key] = path.read_text(encoding="utf-8", errors="replace")
                    pending.append(found[key])
    return dict(sorted(found.items()))


def _imported_names(code: str) -> set[str]:
    modules: list[str] = []
    with suppress(SyntaxError, ValueError):  # the child process reports those
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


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
