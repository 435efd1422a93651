"""What Slurm's error numbers mean. They are the same through slurmrestd and through libslurm."""

import re

from slurmtune_operator.slurm.protocol import NotedError, NotYetError, OutageError, RejectedError

UNKNOWN_JOB = 2017
AGAINST_POLICY = 2050  # both for too many jobs and for a job that is too large
_AUTHENTICATION = 1007
_NOT_NOW = (11, 2007, AGAINST_POLICY, 2070)  # the last: its partition is drained
_OUTAGES = (range(-1, 0), range(1000, 2000), range(5000, 6000), range(7000, 8000))
_ADVICE = {
    2000: "Check scheduling.partitions.",
    2014: "Check resources, scheduling.constraint and scheduling.exclude against what the nodes have.",
    2018: "Check scheduling.exclude.",
    2029: "Check scheduling.constraint.",
    2045: "Check the tenant's user and account in the profile.",
    2051: "Lower resources.timeLimit.",
    2053: "Check scheduling.reservation.",
    2066: "Check scheduling.qos.",
}

# Slurm's commands print an error's text and not its number.
_TEXTS = {
    11: "retrying|temporarily unavailable|MaxJobCount|submissions disabled|I/O error writing script",
    2000: "Invalid partition name|No partition specified",
    2014: "Requested node configuration is not available",
    UNKNOWN_JOB: "Invalid job id specified",
    2018: "Invalid node name",
    2029: "Invalid feature specification",
    2045: "Invalid account",
    AGAINST_POLICY: "violates accounting/QOS policy",
    2051: "Requested time limit is invalid",
    2053: "Requested reservation is invalid",
    2066: "Invalid qos specification",
    2070: "Required partition not available",
}


def error_number(text: str) -> int:
    return next((number for number, pattern in _TEXTS.items() if re.search(pattern, text)), 0)


class RefusedError(Exception):
    def __init__(self, number: int, text: str) -> None:
        super().__init__(text)
        self.number = number


class ErrorMapper:
    """Turns Slurm's errors for one user on one cluster into exceptions with a reason and advice."""

    def __init__(self, place: str, user: str) -> None:
        self._place, self._user = place, user

    def error(self, number: int, text: str) -> OutageError | RefusedError:
        if number == _AUTHENTICATION:
            return self.bad_token()
        if any(number in outage for outage in _OUTAGES):
            return self.outage(text if number > 0 else "the controller cannot be reached")
        return RefusedError(number, text)

    def rejection(self, refusal: RefusedError) -> NotedError:
        """For a submit that Slurm refused."""
        if refusal.number in _NOT_NOW:
            message = f"Slurm takes no such job from {self._user} now: {refusal}. The run will try again."
            return NotYetError("SubmitLimit", message)
        advice = _ADVICE.get(refusal.number, "Check resources and scheduling.")
        return RejectedError("JobRejected", f"Slurm refused the job: {refusal}. {advice}")

    def outage(self, cause: str, retry_after_seconds: float = 0) -> OutageError:
        return OutageError("SlurmUnreachable", f"Slurm {self._place} does not answer ({cause}).", retry_after_seconds)

    def bad_token(self) -> OutageError:
        return OutageError(
            "SlurmTokenRejected",
            f"Slurm {self._place} rejects the token for {self._user}. It has expired, the key is wrong, or the "
            "user is unknown. Check the Secret that the profile names.",
        )
