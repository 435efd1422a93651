"""Job names. A name says whose job it is, so one that never reached a status can still be traced."""

import re
from typing import NamedTuple

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.results import Stage
from slurmtune_operator.ports import Key

_NAME = re.compile(
    r"(?P<namespace>[a-z0-9-]+)_(?P<name>[a-z0-9.-]+)_(?P<stage>[a-z]+)-\d+_(?P<uid>\w+)-(?P<sequence>\d+)"
)
_LONGEST_RUN_NAME = 120  # the name is also a file's
_OF_ENDPOINTS = {"prepare": "setup", "serve": "serve"}  # a run may have the same name


class Origin(NamedTuple):
    run: Key
    uid: str
    sequence: int


def short_uid(run: Workload) -> str:
    return run.metadata.uid[:8]


def job_name(run: Workload, stage: Stage, attempt: int, sequence: int) -> str:
    name = run.metadata.name[:_LONGEST_RUN_NAME]
    word = _OF_ENDPOINTS[stage] if isinstance(run, FineTuneEndpoint) else stage
    return f"{run.metadata.namespace}_{name}_{word}-{attempt}_{short_uid(run)}-{sequence}"


def origin(name: str) -> Origin | None:
    if not (found := _NAME.fullmatch(name)):
        return None
    kind = [FineTuneEndpoint.__name__] if found["stage"] in _OF_ENDPOINTS.values() else []
    return Origin(Key(found["namespace"], found["name"], *kind), found["uid"], int(found["sequence"]))
