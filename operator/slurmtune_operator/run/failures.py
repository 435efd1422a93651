"""Every way that a job can end badly, with its reason and what the operator does about it."""

from dataclasses import dataclass
from enum import Enum, auto

from slurmtune_api.exits import Exit
from slurmtune_api.report import Report


class Then(Enum):
    RESUME = auto()
    """Another attempt at once. It is free if there was progress, and counts towards `limit` if not."""
    PREPARE = auto()
    """Like RESUME, but prepare first checks what is on disk."""
    RETRY = auto()
    """Another attempt after a back-off, which spends one of `spec.retries`."""
    FAIL = auto()
    """It would only happen again."""


@dataclass(frozen=True)
class Policy:
    then: Then
    what: str
    advice: str = ""
    limit: int = 0
    blames_node: bool = False


POLICIES = {
    "Preempted": Policy(Then.RESUME, "Slurm preempted it", "Use a QoS that is preempted less.", limit=50),
    "TimeLimit": Policy(Then.RESUME, "it reached its time limit", "Raise the stage's timeLimit.", limit=3),
    "NodeFailure": Policy(Then.RESUME, "a node failed", "Tell the cluster's admin.", limit=20, blames_node=True),
    "PrologFailure": Policy(
        Then.RESUME, "a node's prolog failed", "Tell the cluster's admin.", limit=20, blames_node=True
    ),
    "Hung": Policy(Then.RESUME, "it stopped making progress", "The log has the stacks.", limit=3, blames_node=True),
    "Interrupted": Policy(Then.RESUME, "it was stopped from outside", "Find what stops it.", limit=20),
    "GpuMemoryTight": Policy(
        Then.RESUME, "a GPU ran out of memory, so less is used from now", "Use more GPUs.", limit=8
    ),
    "JobLost": Policy(Then.PREPARE, "Slurm forgot it, and it left no word of its end", "See its log.", limit=20),
    "NoReport": Policy(Then.PREPARE, "its report never arrived", "Check that jobs may run scontrol update.", limit=2),
    "FilesMissing": Policy(
        Then.PREPARE, "files from prepare had changed or gone", "All nodes must share the storage.", limit=2
    ),
    "CheckpointsLost": Policy(
        Then.PREPARE,
        "its checkpoints keep getting lost",
        "All nodes must share storage.scratch, with no cleaner.",
        limit=3,
    ),
    "Crashed": Policy(Then.RETRY, "it crashed", "The log has the details.", blames_node=True),
    "NoGpu": Policy(Then.FAIL, "it found no GPU"),
    "WrongInput": Policy(Then.FAIL, "its input is wrong", "The log has the details."),
    "GpuOutOfMemory": Policy(Then.FAIL, "a GPU ran out of memory", "Lower data.maxLength."),
    "HostOutOfMemory": Policy(Then.FAIL, "it ran out of host memory", "Raise resources.memoryPerGpu."),
    "LossNotFinite": Policy(Then.FAIL, "the loss is not finite", "Lower training.learningRate."),
    "DiskFull": Policy(Then.FAIL, "the disk is full", "Free some space."),
    "StorageNotWritable": Policy(
        Then.FAIL, "it cannot write its files", "The Slurm user needs write access and room in the profile's storage."
    ),
    "PythonMissing": Policy(
        Then.FAIL,
        "its node has no such Python 3.11 or later",
        "Correct the profile's runtime.python or runtime.nodePython.",
    ),
    "SlurmCommandsMissing": Policy(
        Then.FAIL, "srun or scontrol is not on its PATH", "Set PATH in the profile's env to include them."
    ),
    "Superseded": Policy(Then.FAIL, "another job took over the run's folder", "Give one of the runs another name."),
    "Cancelled": Policy(Then.FAIL, "someone cancelled it in Slurm", "Its checkpoints are kept."),
}

_BY_STATE = {
    "PREEMPTED": "Preempted",
    "TIMEOUT": "TimeLimit",
    "DEADLINE": "TimeLimit",
    "NODE_FAIL": "NodeFailure",
    "BOOT_FAIL": "NodeFailure",
    "OUT_OF_MEMORY": "HostOutOfMemory",
}
_BY_EXIT: dict[int | None, str] = {
    Exit.DONE: "NoReport",
    Exit.WRONG_INPUT: "WrongInput",
    Exit.FILES_MISSING: "FilesMissing",
    Exit.NO_PYTHON: "PythonMissing",
    Exit.NO_SLURM_COMMANDS: "SlurmCommandsMissing",
    Exit.NO_GPU: "NoGpu",
    Exit.GPU_OUT_OF_MEMORY: "GpuOutOfMemory",
    Exit.GPU_MEMORY_TIGHT: "GpuMemoryTight",
    Exit.HOST_OUT_OF_MEMORY: "HostOutOfMemory",
    Exit.HUNG: "Hung",
    Exit.LOSS_NOT_FINITE: "LossNotFinite",
    Exit.STOPPED: "Interrupted",
    Exit.TIME_LIMIT: "TimeLimit",
    Exit.DISK_FULL: "DiskFull",
    Exit.NOT_WRITABLE: "StorageNotWritable",
    Exit.SUPERSEDED: "Superseded",
    120: "DiskFull",  # Python's own, when it cannot flush its log: a run keeps the trainer that prepared it
}
_CANNOT_OPEN_LOG = 53  # Slurm reports this as a signal


@dataclass(frozen=True)
class Ending:
    state: str
    exit_code: int | None = None
    signal: int | None = None
    report: Report | None = None
    node: str | None = None
    """The node that Slurm blames, or else the job's only one."""
    was_released: bool = True
    died_in_prolog: bool = False


def classify(ending: Ending) -> str:
    """Slurm's state comes before the exit code: a preempted job also exits as stopped."""
    if ending.state in _BY_STATE:
        return _BY_STATE[ending.state]
    if ending.state == "CANCELLED":
        return "Interrupted" if not ending.was_released else "PrologFailure" if ending.died_in_prolog else "Cancelled"
    if ending.state == "LOST" and ending.exit_code is None:
        return "JobLost"
    if ending.signal:
        return "StorageNotWritable" if ending.signal == _CANNOT_OPEN_LOG else "Crashed"
    return _BY_EXIT.get(ending.exit_code, "Crashed")
