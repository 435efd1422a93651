"""Follows what the ranks say, and concludes how the job ended and which rank is to blame."""

import re
from collections.abc import Sequence

from slurmtune_api.exits import Exit
from slurmtune_trainer.launcher.channel import Message, receive
from slurmtune_trainer.launcher.secrets import redacted

_TASK_ENDED = re.compile(r"srun: error: (?P<node>[\w.-]+): tasks? (?P<rank>\d+)[\d,-]*: (?P<how>.+)")
_TOLD_TO_STOP = ("Terminated", "User defined signal 1")


class Witness:
    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self.report: Message = {}
        self.messages_heard = 0
        self._latest: dict[int, Message] = {}
        self._first_to_die: Message | None = None

    def hear(self, line: str) -> str:
        """Take in a line of output, and return what belongs in the log."""
        text, message = receive(line)
        if message:
            self.messages_heard += 1
            self._latest[message["rank"]] = message
            self.report = self.report | message.get("report", {})
        elif (ended := _TASK_ENDED.search(text)) and not self._first_to_die:
            self.died(int(ended["rank"]), ended["node"], ended["how"])
        return redacted(text, self._secrets)

    def died(self, rank: int, node: str, how: str) -> None:
        self._first_to_die = {"rank": rank, "node": node, "exception": how}

    def conclude(self, return_code: int) -> Exit:
        """How the tasks ended. The first to die is the cause: the others only lost their peer."""
        death = self._first_to_die
        speaker = self._latest.get(death["rank"] if death else 0, {})
        if end := speaker.get("end"):
            failure = {"rank": speaker["rank"], "node": speaker["node"], **end.get("failure", {})}
            self._tell(end.get("reason"), end.get("message"), failure if "failure" in end else None)
            return Exit(end["code"])
        if death and death["exception"].startswith(_TOLD_TO_STOP):
            return Exit.STOPPED
        if death and death["exception"].startswith("Out Of Memory"):
            self._tell(None, None, death)
            return Exit.HOST_OUT_OF_MEMORY
        self._tell(None, None, death or {"exception": f"Exited with exit code {return_code}"})
        return Exit.CRASHED

    def blame_for_hang(self) -> None:
        """A rank that waits for the others is a victim, so blame the first that does not."""
        stuck = [said for _, said in sorted(self._latest.items()) if not said.get("waiting")]
        if stuck:
            self._tell(None, None, {"rank": stuck[0]["rank"], "node": stuck[0]["node"]})

    def _tell(self, reason: str | None, message: str | None, failure: Message | None) -> None:
        told = {"reason": reason, "message": message, "failure": failure}
        self.report = self.report | {key: value for key, value in told.items() if value}
