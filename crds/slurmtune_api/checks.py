"""The levels of doctor's checks. A warning is a check that passed, so a client that knows two levels still reads it."""

from slurmtune_api.results import Check

WARNING = "Warning: "


def ok(detail: str) -> Check:
    return Check(passed=True, detail=detail)


def warning(detail: str) -> Check:
    return Check(passed=True, detail=WARNING + detail)


def failed(detail: str) -> Check:
    return Check(passed=False, detail=detail)


def level_of(check: Check) -> str:
    return "failed" if not check.passed else "warning" if check.detail.startswith(WARNING) else "ok"
