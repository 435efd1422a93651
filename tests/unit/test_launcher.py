import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from importlib.resources import files
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.exits import Exit
from slurmtune_api.report import LedgerEntry, Report, read_report
from slurmtune_api.results import DataSummary, Metric, Metrics, Plan, Progress, Scores
from slurmtune_trainer.launcher import allocation
from slurmtune_trainer.launcher.channel import shortened
from slurmtune_trainer.launcher.rank import ending
from slurmtune_trainer.launcher.supervisor import Limits, Supervisor
from slurmtune_trainer.launcher.witness import Witness


def said(rank, **message):
    return "@slurmtune " + json.dumps({"rank": rank, "node": f"node{rank}", **message})


def crash(rank, exception):
    return said(rank, end={"code": Exit.CRASHED, "failure": {"exception": exception}})


def heard(*lines, secrets=()):
    witness = Witness(secrets)
    return witness, "".join(witness.hear(line) for line in lines)


@settings(max_examples=30)
@given(st.text(max_size=3000), st.text(max_size=3000))
def test_any_failure_fits_a_comment_and_keeps_its_ends(text, location):
    report = {"reason": "InvalidData", "message": f"cause {text} remedy", "failure": {"location": location}}
    comment = shortened(report, REPORT_BYTES, packed)
    assert len(comment.encode()) <= REPORT_BYTES
    assert re.fullmatch("cause.*remedy", read_report(comment).message, re.DOTALL)


def test_the_fullest_report_fits_a_comment_uncut():
    chance, names = random.Random(0), get_args(Metric)

    def share():
        return round(chance.random(), 4)

    def metrics():
        intervals = {name: [share(), share()] for name in names}
        return Metrics(**{name: share() for name in names}, capped_answers=123, intervals=intervals)

    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "experts.gate_up_proj", "experts.down_proj"]
    sizes = dict.fromkeys(["memoryPerGpuGiB", "checkpointGiB", "storageGiB", "estimatedGpuHours"], 1234.5)
    sizes["savings"] = ["packing", "lastLayer", "chunkedLoss", "fusedLora", "flashAttention"]
    sizes["skippedSavings"] = {"sharedPrefix": "each row draws its own dropout", "compiledLayers": "it has experts"}
    why = "A whole copy needs 591.3 GiB, and a GPU has 140.0 GiB. 75% of the layers are recomputed to fit."
    report = Report(
        next="done",
        fingerprint="0123456789abcdef",
        checkpoint_step=123456,
        data=DataSummary(**{name: chance.randrange(10**9) for name in DataSummary.model_fields}),
        plan=Plan(
            strategy="fsdp", why=why, trainable_parameters=32762123264, trained_layers=layers, steps=5514, **sizes
        ),
        files=["adapter", "model", "report.html"],
        scoring_gpus=2,
        progress=Progress(
            step=5514,
            total_steps=5514,
            loss=12.3456,
            holdout_loss=11.2345,
            curve=[round(3 * share(), 2) for _ in range(24)],
        ),
        scores=Scores(base=metrics(), tuned=metrics(), rows=1000, prompts=200, samples=dict.fromkeys(names, 187)),
        recovered=LedgerEntry(seconds=123456.7, exit_code=0),
    )
    comment = packed(json.dumps(report.wire(), separators=(",", ":")))
    assert len(comment) <= REPORT_BYTES
    assert read_report(comment) == report


@pytest.mark.parametrize("comment", ["z:", "z:not deflated", "z:ü", packed(" " * 10**6 + "{}")])
def test_a_forged_packed_comment_is_no_report(comment):
    assert read_report(comment) is None


def test_the_first_rank_to_die_is_blamed_not_those_that_lost_their_peer():
    witness, _ = heard(
        crash(1, "ValueError: the cause"),
        "srun: error: node1: task 1: Exited with exit code 70",
        crash(0, "RuntimeError: Connection closed by peer"),
        "srun: error: node0: task 0: Exited with exit code 70",
    )
    assert witness.conclude(70) == Exit.CRASHED
    assert witness.report["failure"] == {"rank": 1, "node": "node1", "exception": "ValueError: the cause"}


@pytest.mark.parametrize(
    ("how", "code"),
    [("Segmentation fault", Exit.CRASHED), ("Out Of Memory", Exit.HOST_OUT_OF_MEMORY), ("Terminated", Exit.STOPPED)],
)
def test_a_rank_that_dies_without_a_word(how, code):
    witness, _ = heard(said(3), f"srun: error: gpu-7: tasks 3-4,6: {how}", crash(0, "Connection closed"))
    assert witness.conclude(1) == code
    assert witness.report.get("failure") == (
        None if code == Exit.STOPPED else {"rank": 3, "node": "gpu-7", "exception": how}
    )


def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for():
    witness, _ = heard(said(0, waiting=True), said(1, waiting=False), said(2, waiting=True))
    witness.blame_for_hang()
    assert witness.report["failure"] == {"rank": 1, "node": "node1"}


def test_secrets_reach_neither_log_nor_report_even_where_text_is_cut(monkeypatch):
    assert heard("token hf_secret used\n", secrets=["hf_secret"])[1] == "token *** used\n"
    monkeypatch.setenv("SLURMTUNE_ORDER", '{"stage": "train"}')
    with pytest.raises(ValueError) as raised:
        raise ValueError("x" * 195 + "hf_secret")
    assert ending(raised.value, ["hf_secret"])["failure"]["exception"].endswith("x***")


def test_a_job_that_slurm_suspended_is_neither_hung_nor_out_of_budget(monkeypatch):
    jump, real_time = [0], time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + jump[0])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    witness = Witness([])
    monkeypatch.setattr(witness, "hear", lambda _: jump.insert(0, 3600))
    monkeypatch.setattr(witness, "conclude", Exit)
    limits = Limits(warn_at=real_time() + 600, kill_at=real_time() + 600, silence_seconds=600)
    supervisor = Supervisor(witness)
    assert supervisor.run(["/bin/sh", "-c", "sleep 1; echo; sleep 1"], {}, limits) == Exit.DONE
    assert supervisor.suspended_seconds >= 3600


def test_a_message_after_half_a_progress_bar_is_heard():
    witness, log = heard("Loading 50%\r" + said(0, report={"checkpointStep": 3}))
    assert (log, witness.report) == ("Loading 50%\r", {"checkpointStep": 3})


def test_ranks_meet_by_name_even_where_the_head_nodes_address_is_loopback(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "worker-0")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.1.1", 0))])
    assert allocation.head_node_name() == "worker-0"


RANK = """
import os, psutil, torch
from types import SimpleNamespace as Stub
from slurmtune_trainer.job import Seat
from slurmtune_trainer.train.ranks import Ranks
job = Stub(seat=Seat.from_slurm(), order=Stub(ranks=2, hang_timeout_seconds=240), beat=lambda **_: None)
ranks = Ranks(job, torch.device("cpu"))
ports = [one.laddr.port for one in psutil.Process().net_connections() if one.status == "LISTEN"]
print(ranks.gathered(int(os.environ["MASTER_PORT"]) in ports), flush=True)
os._exit(0)
"""


def test_ranks_meet_on_the_batch_node_though_rank_0_is_on_another():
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
    assert (allocation.Clock(0, 3600).warning(300), allocation.Clock(0, 60).warning(300)) == (3300, 45)


def test_the_scripts_exit_codes_are_the_apis():
    script = files("slurmtune_trainer").joinpath("launcher/job.sh").read_text()
    codes = [int(code) for code in re.findall(r" exit (\d+)", script)]
    assert codes == [Exit.WRONG_INPUT, Exit.NO_PYTHON, Exit.FILES_MISSING, Exit.DISK_FULL, Exit.NOT_WRITABLE]
