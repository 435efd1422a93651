import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.exits import Exit
from slurmtune_api.report import read_report
from slurmtune_trainer.launcher import allocation
from slurmtune_trainer.launcher.channel import truncated_json
from slurmtune_trainer.launcher.rank import exit_message
from slurmtune_trainer.launcher.rank_monitor import RankMonitor
from slurmtune_trainer.launcher.supervisor import Deadlines, Supervisor


def rank_line(rank, **message):
    return "@slurmtune " + json.dumps({"rank": rank, "node": f"node{rank}", **message})


def crash(rank, exception):
    return rank_line(rank, end={"code": Exit.CRASHED, "failure": {"exception": exception}})


def monitored(*lines, secrets=()):
    monitor = RankMonitor(secrets)
    return monitor, "".join(monitor.process_line(line) for line in lines)


@settings(max_examples=30)
@given(st.text(max_size=3000), st.text(max_size=3000))
def test_any_failure_fits_a_comment_and_keeps_its_ends(text, location):
    report = {"reason": "InvalidData", "message": f"cause {text} remedy", "failure": {"location": location}}
    comment = truncated_json(report, REPORT_BYTES, packed)
    assert len(comment.encode()) <= REPORT_BYTES
    assert re.fullmatch("cause.*remedy", read_report(comment).message, re.DOTALL)


@pytest.mark.parametrize("comment", ["z:", "z:not deflated", "z:ü", packed(" " * 10**6 + "{}")])
def test_a_forged_packed_comment_is_no_report(comment):
    assert read_report(comment) is None


def test_the_first_rank_to_die_is_blamed_not_those_that_lost_their_peer():
    monitor, _ = monitored(
        crash(1, "ValueError: the cause"),
        "srun: error: node1: task 1: Exited with exit code 70",
        crash(0, "RuntimeError: Connection closed by peer"),
        "srun: error: node0: task 0: Exited with exit code 70",
    )
    assert monitor.exit_code(70) == Exit.CRASHED
    assert monitor.report["failure"] == {"rank": 1, "node": "node1", "exception": "ValueError: the cause"}


@pytest.mark.parametrize(
    ("how", "code"),
    [("Segmentation fault", Exit.CRASHED), ("Out Of Memory", Exit.HOST_OUT_OF_MEMORY), ("Terminated", Exit.STOPPED)],
)
def test_a_rank_that_dies_without_a_message(how, code):
    monitor, _ = monitored(rank_line(3), f"srun: error: gpu-7: tasks 3-4,6: {how}", crash(0, "Connection closed"))
    assert monitor.exit_code(1) == code
    assert monitor.report.get("failure") == (
        None if code == Exit.STOPPED else {"rank": 3, "node": "gpu-7", "exception": how}
    )


def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for():
    monitor, _ = monitored(rank_line(0, waiting=True), rank_line(1, waiting=False), rank_line(2, waiting=True))
    monitor.record_hang()
    assert monitor.report["failure"] == {"rank": 1, "node": "node1"}


def test_secrets_reach_neither_log_nor_report_even_where_text_is_cut(monkeypatch):
    assert monitored("token hf_secret used\n", secrets=["hf_secret"])[1] == "token *** used\n"
    monkeypatch.setenv("SLURMTUNE_ORDER", '{"stage": "train"}')
    with pytest.raises(ValueError) as raised:
        raise ValueError("x" * 195 + "hf_secret")
    assert exit_message(raised.value, ["hf_secret"])["failure"]["exception"].endswith("x***")


def test_a_job_that_slurm_suspended_is_neither_hung_nor_out_of_budget(monkeypatch):
    jump, real_time = [0], time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + jump[0])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monitor = RankMonitor([])
    monkeypatch.setattr(monitor, "process_line", lambda _: jump.insert(0, 3600))
    monkeypatch.setattr(monitor, "exit_code", Exit)
    deadlines = Deadlines(warn_at=real_time() + 600, kill_at=real_time() + 600, hang_timeout=600)
    supervisor = Supervisor(monitor)
    assert supervisor.run(["/bin/sh", "-c", "sleep 1; echo; sleep 1"], {}, deadlines) == Exit.DONE
    assert supervisor.suspended_seconds >= 3600


def test_a_message_after_half_a_progress_bar_is_parsed():
    monitor, log = monitored("Loading 50%\r" + rank_line(0, report={"checkpointStep": 3}))
    assert (log, monitor.report) == ("Loading 50%\r", {"checkpointStep": 3})


def test_rendezvous_is_by_host_name_even_where_the_head_nodes_address_is_loopback(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "worker-0")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.1.1", 0))])
    assert allocation.head_node_name() == "worker-0"


RANK = """
import os, psutil, torch
from types import SimpleNamespace as Stub
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.training.distributed import ProcessGroup
group = ProcessGroup(RankInfo.from_slurm(), torch.device("cpu"), Stub(heartbeat=lambda **_: None), hang_seconds=240)
ports = [one.laddr.port for one in psutil.Process().net_connections() if one.status == "LISTEN"]
print(group.all_gather(int(os.environ["MASTER_PORT"]) in ports), flush=True)
os._exit(0)
"""


def test_rendezvous_is_on_the_batch_node_though_rank_0_is_on_another():
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with allocation.reserve_port() as port:
        job |= {"MASTER_ADDR": "worker-0", "MASTER_PORT": str(port.getsockname()[1])}
        job = os.environ | job | {allocation.BATCH_NODE_VARIABLE: "worker-0"}
        tasks = [job | {"SLURM_PROCID": str(rank), "SLURMD_NODENAME": f"worker-{1 - rank}"} for rank in range(2)]
        ranks = [subprocess.Popen([sys.executable, "-c", RANK], env=task, stdout=subprocess.PIPE) for task in tasks]
        assert [rank.communicate()[0] for rank in ranks] == [b"[False, True]\n"] * 2


def test_two_jobs_on_a_node_get_different_ports():
    with allocation.reserve_port() as one, allocation.reserve_port() as other:
        assert one.getsockname() != other.getsockname()


def test_a_short_job_keeps_three_quarters_of_its_time():
    assert allocation.JobClock(0, 3600).checkpoint_at(300) == 3300
    assert allocation.JobClock(0, 60).checkpoint_at(300) == 45


def test_the_scripts_exit_codes_are_the_apis():
    script = files("slurmtune_trainer").joinpath("launcher/job.sh").read_text()
    codes = [int(code) for code in re.findall(r" exit (\d+)", script)]
    assert codes == [Exit.WRONG_INPUT, Exit.NO_PYTHON, Exit.FILES_MISSING, Exit.DISK_FULL, Exit.NOT_WRITABLE]
