"""Reads the ranks' messages, and decides the job's exit code and which rank caused a failure."""

import re
from collections.abc import Sequence

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.redact import redacted
from slurmtune_trainer.launcher.channel import Message, receive

_TASK_ENDED = re.compile(r"srun: error: (?P<node>[\w.-]+): tasks? (?P<rank>\d+)[\d,-]*: (?P<how>.+)")
_STOP_SIGNALS = ("Terminated", "User defined signal 1")


class RankMonitor:
    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self.report: Message = {}
        self.heartbeats = 0
        self._latest: dict[int, Message] = {}
        self._first_to_die: Message | None = None

    def process_line(self, line: str) -> str:
        """Processes a line of the ranks' output, and returns the redacted text for the log."""
        text, message = receive(line)
        if message:
            self.heartbeats += 1
            self._latest[message["rank"]] = message
            self.report = self.report | message.get("report", {})
        elif (ended := _TASK_ENDED.search(text)) and not self._first_to_die:
            self._first_to_die = {"rank": int(ended["rank"]), "node": ended["node"], "exception": ended["how"]}
        return redacted(text, self._secrets)

    def exit_code(self, return_code: int) -> Exit:
        """Records why the ranks ended. The first to die is the root cause: the others only lost their peer."""
        death = self._first_to_die
        last_message = self._latest.get(death["rank"] if death else 0, {})
        if end := last_message.get("end"):
            failure = {"rank": last_message["rank"], "node": last_message["node"], **end.get("failure", {})}
            self._record(end.get("reason"), end.get("message"), failure if "failure" in end else None)
            return Exit(end["code"])
        if death and death["exception"].startswith(_STOP_SIGNALS):
            return Exit.STOPPED
        if death and death["exception"].startswith("Out Of Memory"):
            self._record(None, None, death)
            return Exit.HOST_OUT_OF_MEMORY
        self._record(None, None, death or {"exception": f"Exited with exit code {return_code}"})
        return Exit.CRASHED

    def record_hang(self) -> None:
        """Blames the first rank that is not waiting in a collective. Those that wait are only blocked by it."""
        if stuck := [message for _, message in sorted(self._latest.items()) if not message.get("waiting")]:
            self._record(None, None, {"rank": stuck[0]["rank"], "node": stuck[0]["node"]})

    def _record(self, reason: str | None, message: str | None, failure: Message | None) -> None:
        fields = {"reason": reason, "message": message, "failure": failure}
        self.report = self.report | {key: value for key, value in fields.items() if value}
