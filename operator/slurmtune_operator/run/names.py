"""Job names. A name says whose job it is, so one that never reached a status can still be traced."""

import re
from typing import NamedTuple

from slurmtune_api.results import Stage
from slurmtune_api.run import FineTuneRun
from slurmtune_operator.ports import RunKey

_NAME = re.compile(r"(?P<namespace>[a-z0-9-]+)_(?P<name>[a-z0-9.-]+)_[a-z]+-\d+_(?P<uid>\w+)-(?P<sequence>\d+)")
_LONGEST_RUN_NAME = 120  # the name is also a file's


class Origin(NamedTuple):
    run: RunKey
    uid: str
    sequence: int


def short_uid(run: FineTuneRun) -> str:
    return run.metadata.uid[:8]


def job_name(run: FineTuneRun, stage: Stage, attempt: int, sequence: int) -> str:
    name = run.metadata.name[:_LONGEST_RUN_NAME]
    return f"{run.metadata.namespace}_{name}_{stage}-{attempt}_{short_uid(run)}-{sequence}"


def origin(name: str) -> Origin | None:
    found = _NAME.fullmatch(name)
    return Origin(RunKey(found["namespace"], found["name"]), found["uid"], int(found["sequence"])) if found else None
