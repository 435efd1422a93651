"""The columns of squeue and sacct, as the protocol's types. Not --json, which needs a plugin and differs by release."""

import pwd
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from slurmtune_operator.slurm.protocol import AWAITING_RELEASE, SlurmJob

HELD_FOR = timedelta(days=3650)
QUEUED = (
    *("JobId", "Name", "UserName", "State", "Reason", "Partition", "QOS", "Comment", "NodeList", "tres-alloc"),
    *("SubmitTime", "StartTime", "EndTime", "TimeUsed", "TimeLimit", "exit_code", "RestartCnt"),
)
ACCOUNTED = (
    *("JobIDRaw", "JobName", "User", "State", "Comment", "NodeList", "AllocTRES"),
    *("Submit", "Start", "End", "ElapsedRaw", "ExitCode"),
)
ACCOUNTED_LATELY = ("FailedNode", "Restarts")  # older releases lack them
# The commands print a flag in place of the state that it is set on.
_FLAGS = {
    "RUNNING": "CONFIGURING|RESIZING|SIGNALING|STOPPED|POWER_UP_NODE",
    "PENDING": "REQUEUE.*|SPECIAL_EXIT|RESV_DEL_HOLD|EXPEDITING",
    "COMPLETING": "STAGE_OUT",
}
# squeue prints a description in place of the reason, where Slurm has one.
_DESCRIPTIONS = {
    "ReqNodeNotAvail": "ReqNodeNotAvail.*",
    "Resources": "Nodes required for job are DOWN.*",
    "AccountNotAllowed": ".*account not permitted to use this partition.*",
    "QOSNotAllowed": ".*QOS not permitted to use this partition.*",
    "ReservationDeleted": "Reservation .* was deleted",
    "ReservationInvalid": "Reservation .* is invalid",
    "QOSGrpWallLimit": "Job is at or exceeds QOS .* group (wall limit|max TRES).*",
    "AssocGrpWallLimit": "Job is at or exceeds association .* group (wall limit|max TRES).*",
}


def state(printed: str) -> str:
    return _look_up(_FLAGS, printed)


def queued_job(row: dict[str, str], now: datetime) -> SlurmJob:
    current, start, nodes = state(row["State"]), _time(row["StartTime"]), _text(row["NodeList"])
    is_held = current == "PENDING" and start is not None and start > now + HELD_FOR / 2
    reason, limit = _look_up(_DESCRIPTIONS, row["Reason"]), duration_seconds(row["TimeLimit"])
    if reason == "BeginTime" and not (start and start > now):
        reason = "None"  # it was just released, and the scheduler has yet to look at it
    exit_code, signal = _exit(row["exit_code"])
    return SlurmJob(
        id=int(row["JobId"]),
        name=row["Name"],
        user=row["UserName"],
        state=current,
        submit_time=_time(row["SubmitTime"]) or now,
        reason=reason,
        partition=row["Partition"],
        comment=AWAITING_RELEASE if is_held else _text(row["Comment"]),
        start_time=None if is_held else start,
        end_time=None if current in ("PENDING", "RUNNING", "SUSPENDED") else _time(row["EndTime"]),
        run_seconds=duration_seconds(row["TimeUsed"]) or 0,
        time_limit_minutes=None if limit is None else limit // 60,
        gpus=gpu_count(row["tres-alloc"]) if nodes else None,  # until then the column holds what was asked for
        nodes=nodes,
        exit_code=exit_code,
        signal=signal,
        restarts=int(row["RestartCnt"]),
    )


def accounted_job(row: dict[str, str], now: datetime) -> SlurmJob:
    ended_as, _, canceller = row["State"].partition(" by ")
    exit_code, signal = _exit(row["ExitCode"])
    return SlurmJob(
        id=int(row["JobIDRaw"]),
        name=row["JobName"],
        user=row["User"],
        state=ended_as,
        submit_time=_time(row["Submit"]) or now,
        comment=row["Comment"],
        from_accounting=True,
        start_time=_time(row["Start"]),
        end_time=_time(row["End"]),
        run_seconds=int(row["ElapsedRaw"]),
        gpus=gpu_count(row["AllocTRES"]),
        nodes=row["NodeList"].removeprefix("None assigned"),
        failed_node=row.get("FailedNode", ""),
        exit_code=exit_code,
        signal=signal,
        restarts=int(row.get("Restarts") or 0),
        cancelled_by_user=canceller.isdecimal() and not _is_slurm(int(canceller)),
    )


def gpu_count(resources: str) -> int | None:
    found = re.search(r"gres/gpu=(\d+)", resources)
    return int(found[1]) if found else None


def duration_seconds(printed: str) -> int | None:
    """None for UNLIMITED and its like."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", printed)):
        return None
    return sum(int(count or 0) * unit for count, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def _look_up(table: dict[str, str], printed: str) -> str:
    return next((name for name, pattern in table.items() if re.fullmatch(pattern, printed)), printed)


def _is_slurm(uid: int) -> bool:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name in ("root", "slurm")
    return False


def _exit(printed: str) -> tuple[int | None, int | None]:
    """The exit code or the signal. Older releases of squeue print the status that wait() returns."""
    if found := re.fullmatch(r"(\d+):(\d+)", printed):
        code, signal = int(found[1]), int(found[2])
    elif printed.isdecimal() and int(printed) < 2**16:
        code, signal = int(printed) >> 8, int(printed) & 0x7F
    else:
        return None, None
    return (None, signal) if signal else (code, None)


def _text(printed: str) -> str:
    return "" if printed == "(null)" else printed


def _time(printed: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(printed).replace(tzinfo=UTC)
    return None
