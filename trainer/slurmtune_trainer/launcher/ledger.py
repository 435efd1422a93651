"""The ledger: a JSON file per job, with its time, exit code and last report. It outlives Slurm's record of the job."""

import json
from contextlib import suppress
from pathlib import Path

from slurmtune_trainer.core.files import write_text
from slurmtune_trainer.launcher.channel import Message


def write_entry(spec: Message, started: float, seconds: float, exit_code: int | None, report: Message) -> None:
    entry = {
        "format": 1,
        "stage": spec["stage"],
        "fingerprint": report.get("fingerprint") or spec.get("fingerprint"),
        "gpus": spec["gpus"],
        "pricePerHour": spec["hardware"].get("pricePerHour"),
        "started": started,
        "seconds": round(seconds, 1),
        "exitCode": exit_code,
        "report": report,
    }
    # On a full disk, the job must still go on to report that the disk is full.
    with suppress(OSError):
        write_text(entry_file(Path(spec["directory"]), spec["job"]), json.dumps(entry))


def recovered_report(directory: Path, job: str) -> Message:
    """That job's last report, with its time and exit code. A job that left no entry never ran."""
    path = entry_file(directory, job)
    if not path.exists():
        return {"recovered": {}}
    entry = json.loads(path.read_text(encoding="utf-8"))
    return {**entry["report"], "recovered": {"seconds": entry["seconds"], "exitCode": entry["exitCode"]}}


def gpu_hours(directory: Path, fingerprint: str | None) -> float:
    return _hours([entry for entry in _entries(directory) if entry["fingerprint"] == fingerprint])


def all_gpu_hours(directory: Path) -> float:
    return _hours(_entries(directory))


def _entries(directory: Path) -> list[Message]:
    return [json.loads(path.read_bytes()) for path in directory.glob("jobs/[!.]*.json")]


def _hours(entries: list[Message]) -> float:
    return float(sum(entry["gpus"] * entry["seconds"] for entry in entries)) / 3600


def entry_file(directory: Path, job: str) -> Path:
    return directory / "jobs" / f"{job}.json"
