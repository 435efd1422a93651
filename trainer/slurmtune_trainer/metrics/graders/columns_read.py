"""The columns of a row that a grader names."""

import ast
from contextlib import suppress

from slurmtune_api.graders import Grader
from slurmtune_trainer.metrics.graders.judge_prompt import columns_named
from slurmtune_trainer.metrics.graders.marks import GraderError
from slurmtune_trainer.metrics.graders.python_grader import program_of


def columns_read(grader: Grader) -> set[str]:
    """Of Python code, every string that it spells out. Code that cannot be read is reported when it is tried."""
    paths = {*filter(None, [grader.reference]), *columns_named(grader.prompt or "")}
    names = paths | {path.partition(".")[0] for path in paths}
    with suppress(GraderError, SyntaxError, ValueError, RecursionError):
        program = program_of(grader.source) if grader.source else {"code": "", "imports": {}}
        for code in (program["code"], *program["imports"].values()):
            constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
            names.update(value for value in constants if isinstance(value, str))
    return names
