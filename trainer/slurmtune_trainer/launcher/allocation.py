"""The job's Slurm allocation: its time limit, its rendezvous address, and the comment that carries its report."""

import json
import os
import re
import socket
import subprocess
import time
from dataclasses import dataclass

from slurmtune_api.comment import REPORT_BYTES, REPORT_VERSION, packed
from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher.channel import Message, truncated_json

LISTEN_VARIABLE = "SLURMTUNE_LISTEN"
BATCH_NODE_VARIABLE = "SLURMTUNE_BATCH_NODE"


@dataclass(frozen=True)
class JobClock:
    start: float
    end: float

    @classmethod
    def of_this_job(cls) -> "JobClock":
        return cls(float(os.getenv("SLURM_JOB_START_TIME", time.time())), float(os.getenv("SLURM_JOB_END_TIME", "inf")))

    def checkpoint_at(self, grace_seconds: float) -> float:
        """When to checkpoint before the time limit. A short job gives up at most a quarter of its time to that."""
        return self.end - min(grace_seconds, (self.end - self.start) / 4)


def head_node_name() -> str:
    """A host name for MASTER_ADDR. The node's own IP address may be loopback, or a bridge that others cannot reach."""
    name = os.environ["SLURMD_NODENAME"]
    try:
        socket.getaddrinfo(name, None)
    except socket.gaierror:
        return socket.gethostname()
    return name


def listen_address() -> str:
    """Every interface, unless Slurm itself reaches the node by loopback, as on a test cluster."""
    shown = subprocess.run(["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], capture_output=True, text=True)
    if "Unable to contact" in shown.stderr:
        raise StageError(Exit.STOPPED, "Slurm's controller does not answer, so nobody could learn the job's port.")
    found = re.search(r"NodeAddr=(127\.[\d.]+|localhost)\s", shown.stdout)
    return found[1] if found else ""


def hosts_rendezvous(local_rank: int) -> bool:
    """The batch node's first task hosts the rendezvous, as MASTER_ADDR names that node. Rank 0 may be on another."""
    node = os.getenv("SLURMD_NODENAME")
    return local_rank == 0 and node == os.getenv(BATCH_NODE_VARIABLE, node)


def reserve_port() -> socket.socket:
    """Hold a free port without listening on it, so that a rank on this node can, and no other run gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def post_comment(report: Message) -> bool:
    comment = _comment({"v": REPORT_VERSION, **report})
    command = ["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", f"Comment={comment}"]
    try:
        return subprocess.run(command, capture_output=True, timeout=20).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _comment(report: Message) -> str:
    """Encodes the report for the job's comment. If it is too long, the loss curves are dropped first."""
    for curve in ("curve", "holdoutCurve"):
        if len(packed(json.dumps(report, separators=(",", ":")))) > REPORT_BYTES and "progress" in report:
            report = report | {"progress": {key: value for key, value in report["progress"].items() if key != curve}}
    return truncated_json(report, REPORT_BYTES, packed)
