"""Reads how a job ended from its ledger entry, which the operator can only have another job do.

On a busy cluster the controller's job starts after Slurm has forgotten the last one, and would miss that job too.
"""

import json
from pathlib import Path

from slurmtune_api.report import LedgerEntry, Report, read_report


def read_ledger(directory: str, job: str) -> Report | None:
    """None if it cannot be read here. A job that left no entry never ran."""
    try:
        entry = json.loads(Path(directory, "jobs", f"{job}.json").read_bytes())
        recovered = {"seconds": entry["seconds"], "exitCode": entry["exitCode"]}
        return read_report(json.dumps(entry["report"] | {"recovered": recovered}))
    except FileNotFoundError:
        return Report(recovered=LedgerEntry())
    except (OSError, ValueError, LookupError, TypeError):
        return None
