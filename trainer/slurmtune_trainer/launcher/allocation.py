"""What Slurm gave this job, and how the job is heard from."""

import os
import socket
import subprocess
import time
from dataclasses import dataclass

from slurmtune_api.comment import REPORT_BYTES, REPORT_VERSION, packed
from slurmtune_trainer.launcher.channel import Message, shortened


@dataclass(frozen=True)
class Clock:
    start: float
    end: float

    @classmethod
    def of_this_job(cls) -> "Clock":
        return cls(float(os.getenv("SLURM_JOB_START_TIME", time.time())), float(os.getenv("SLURM_JOB_END_TIME", "inf")))

    def warning(self, grace_seconds: float) -> float:
        """When to save before the time limit. A short job gives up at most a quarter of its time to that."""
        return self.end - min(grace_seconds, (self.end - self.start) / 4)


def head_node_name() -> str:
    """A name, never an address: the head node's own address may be loopback, or a bridge that no other reaches."""
    name = os.environ["SLURMD_NODENAME"]
    try:
        socket.getaddrinfo(name, None)
    except socket.gaierror:
        return socket.gethostname()
    return name


def reserve_port() -> socket.socket:
    """Hold a free port without listening on it, so that rank 0 can, and no other run on this node gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def post_comment(report: Message) -> bool:
    comment = shortened({"v": REPORT_VERSION, **report}, REPORT_BYTES, packed)
    command = ["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", f"Comment={comment}"]
    try:
        return subprocess.run(command, capture_output=True, timeout=20).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
