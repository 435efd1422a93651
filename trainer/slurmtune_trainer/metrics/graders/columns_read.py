"""The columns of a row that rewards read."""

import ast
from collections.abc import Sequence
from contextlib import suppress

from slurmtune_api.base import Json
from slurmtune_api.graders import Grader
from slurmtune_trainer.data.prompting import Prompting
from slurmtune_trainer.metrics.graders.judge_prompt import columns_named
from slurmtune_trainer.metrics.graders.marks import GraderError
from slurmtune_trainer.metrics.graders.python_grader import program_of


def prompting_for(rewards: Sequence[Grader], context: int | None = None) -> Prompting:
    columns = frozenset[str]().union(*map(_columns_read, rewards))
    return Prompting(context, columns, reads_any_column=any(reward.source for reward in rewards))


def _columns_read(grader: Grader) -> set[str]:
    """Of Python code, every string that it spells out. Code that cannot be read is reported when it is tried."""
    paths = {*filter(None, [grader.reference]), *columns_named(grader.prompt or "")}
    names = paths | {path.partition(".")[0] for path in paths}
    with suppress(GraderError, SyntaxError, ValueError, RecursionError):
        program: Json = program_of(grader.source) if grader.source else {"code": "", "imports": {}}
        for code in (program["code"], *program["imports"].values()):
            constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
            names.update(value for value in constants if isinstance(value, str))
    return names
