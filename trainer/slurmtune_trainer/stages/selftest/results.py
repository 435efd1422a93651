"""What the self-test found: the file that its job writes, and that `slurmtune doctor --train` prints."""

from collections import Counter
from typing import Literal

from slurmtune_api.base import Model

FINGERPRINT = "0" * 16
Level = Literal["ok", "warning", "failed", "skipped"]


class Gpu(Model):
    name: str
    memory_bytes: int
    has_bf16: bool
    driver: str | None = None


class Host(Model):
    """What one rank runs on."""

    node: str
    gpu: Gpu | None = None
    versions: dict[str, str] = {}


class CaseResult(Model):
    name: str
    result: Level = "ok"
    problems: list[str] = []
    """Why it failed, warned or was left out."""
    findings: list[str] = []
    """What was compared, and how near it came."""
    seconds: float = 0
    optimizations: list[str] = []
    losses: list[float] = []
    tokens_per_second: int | None = None
    mfu: float | None = None
    planned_bytes: int | None = None
    """The plan's estimate for one GPU."""
    peak_bytes: int | None = None
    """On the fullest GPU: torch's tensors at their peak, and all that is outside its allocator."""
    trace: str | None = None
    """The traceback, or the last output of a rank that died or hung."""

    def note(self, level: Level, finding: str) -> None:
        (self.findings if level == "ok" else self.problems).append(finding)
        if level != "ok" and self.result != "failed":
            self.result = level


class SelfTest(Model):
    format: Literal[1] = 1
    hosts: list[Host] = []
    teraflops: int | None = None
    """One GPU's peak, which MFU is a share of."""
    parameters: dict[str, int] = {}
    """Of each model."""
    cases: list[CaseResult] = []
    is_complete: bool = False

    def summary(self) -> str:
        counts = Counter(case.result for case in self.cases)
        words: dict[Level, str] = {"failed": "failed", "warning": "warned", "ok": "passed", "skipped": "left out"}
        counted = ", ".join(f"{counts[level]} {word}" for level, word in words.items() if counts[level])
        return f"of {len(self.cases)} cases, {counted}"


def work_folder(scratch: str) -> str:
    """Where a run keeps its checkpoints, so that `slurmtune gc` finds what a killed job leaves."""
    return f"{scratch}/{FINGERPRINT}/checkpoints"


def results_file(directory: str, job: str) -> str:
    """Beside the job's log, since its report has room only for the summary."""
    return f"{directory}/logs/{job}.json"
