"""doctor's checks, and the failure of a driver that is too old. NVML, CUDA and NCCL's log are stand-ins."""

import json
import os
import sysconfig
from types import SimpleNamespace

import pynvml
import pytest
import torch

from slurmtune_api.checks import failed, level_of, ok
from slurmtune_api.comment import REPORT_BYTES, packed
from slurmtune_api.exits import Exit
from slurmtune_api.report import Report, read_report
from slurmtune_api.runtime import Runtime
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher import channel, privileges
from slurmtune_trainer.launcher.channel import truncated_json
from slurmtune_trainer.launcher.rank import exit_message
from slurmtune_trainer.launcher.rank_monitor import RankMonitor
from slurmtune_trainer.modeling.device import choose_device
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.stages import doctor
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job
from support.scenario import training

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
H100, B200, V100 = ("NVIDIA H100", (9, 0)), ("NVIDIA B200", (10, 0)), ("Tesla V100", (7, 0))


@pytest.fixture
def node(monkeypatch):
    def has(gpu, driver, cuda="13.0", error=TOO_OLD):
        def set_device(_):
            raise RuntimeError(error)

        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda _: gpu)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda handle: handle[0])
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda handle: handle[1])
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(torch.cuda, "set_device", set_device)

    return has


@pytest.mark.parametrize(
    ("facts", "runtime", "reason", "words"),
    [
        ((H100, "570.172.08"), {}, "DriverTooOld", 'has 570.172.08. Set runtime.managed.cuda to "12.6"'),
        ((B200, "570.172.08"), {}, "DriverTooOld", 'cuda to "12.9"'),
        ((H100, "535.5", "13.2", "Error 804: forward compatibility"), {}, "DriverTooOld", 'cuda to "12.6"'),
        ((B200, "570.1"), {"python": "/mine"}, "DriverTooOld", "Install torch's build for CUDA 12.9"),
        ((V100, "470.2", "12.6"), {}, "DriverTooOld", "525 or later, and the node has 470.2. Upgrade the driver"),
        ((B200, "570.1", "12.6", NO_KERNEL), {}, "GpuNotSupported", 'B200. Set runtime.managed.cuda to "12.9"'),
        ((B200, "580.1", "12.6", NO_KERNEL), {}, "GpuNotSupported", 'cuda to "13.0"'),
        ((V100, "580.1", "13.0", NO_KERNEL), {}, "GpuNotSupported", 'cuda to "12.6"'),
    ],
)
def test_a_build_that_does_not_fit_fails_once_blames_no_node_and_names_another(node, facts, runtime, reason, words):
    node(*facts)
    scenario = training({"runtime": runtime})
    with pytest.raises(StageError) as raised:
        choose_device(scenario.job_spec, RankInfo())
    end = exit_message(raised.value, [])
    report = {"final": True, "reason": end["reason"], "message": end["message"], "failure": {"node": "node1"}}
    scenario.sees("FAILED", report=report, exit_code=end["code"])
    assert scenario.headline == ("Failed", reason) and words in scenario.status.message
    assert not scenario.status.work.setbacks.node_strikes


def test_a_broken_gpu_under_a_good_driver_is_still_a_crash(node):
    node(H100, "580.65.06", error="CUDA error: uncorrectable ECC error encountered")
    with pytest.raises(RuntimeError, match="ECC"):
        choose_device(training().job_spec, RankInfo())


@pytest.mark.parametrize(("driver", "reason"), [("570.1", "DriverTooOld"), ("580.1", "EngineFailed")])
def test_vllm_that_dies_under_an_old_driver_says_so(node, monkeypatch, driver, reason):
    def serve(_):
        raise StageError(Exit.CRASHED, "vLLM ended", reason="EngineFailed")

    node(H100, driver)
    monkeypatch.setattr("slurmtune_trainer.stages.serve.serve", serve)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "unused")
    with pytest.raises(StageError) as raised:
        run_stage(Job(training().job_spec.model_copy(update={"stage": "serve", "runtime": Runtime()}), print))
    assert raised.value.reason == reason


def nccl_log(network):
    return f"w-0:41:41 [0] NCCL INFO NET/Socket : Using [0]eth0\nw-0:41:77 [0] NCCL INFO Using network {network}\n"


@pytest.mark.parametrize(
    ("log", "speed", "nodes", "level", "words"),
    [
        (nccl_log("IB"), 40, 2, "ok", "NCCL uses IB"),
        (nccl_log("AWS Libfabric"), 11, 2, "ok", "NCCL uses AWS Libfabric"),
        (nccl_log("Socket"), 4, 2, "warning", "TCP sockets"),
        (nccl_log("Libfabric"), 0.8, 2, "warning", "only 0.8 GB/s"),
        (nccl_log("Socket"), 200, 1, "ok", "one node"),
        ("", 40, 2, "warning", "did not say"),
    ],
)
def test_nccls_transport_is_named_and_a_slow_one_warned_of(log, speed, nodes, level, words):
    check = doctor.check_network(log, speed, nodes, uses_nccl=True)
    assert level_of(check) == level and words in check.detail


def test_the_compiler_is_tried_with_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    assert "Install python3-dev" in doctor.check_compiler("node1").detail
    (tmp_path / "Python.h").touch()
    assert level_of(doctor.check_compiler("node1")) == "ok"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "node1 has no C compiler" in doctor.check_compiler("node1").detail


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path / "new")})
    assert level_of(doctor.check_caches()) == "ok"
    os.environ["HF_XET_CACHE"] = str(tmp_path / "file/xet")
    assert level_of(check := doctor.check_caches()) == "failed" and "HF_XET_CACHE" in check.detail
    os.environ["HF_HUB_OFFLINE"] = "1"
    assert level_of(doctor.check_caches()) == "warning"


@pytest.mark.parametrize(
    ("groups", "sudo", "access"),
    [
        ([27, 999], "exit 1", "is in the group sudo and docker"),
        ([100], "echo '(ALL) NOPASSWD: ALL'", "can sudo"),
        ([100], "echo 'User ada is not allowed to run sudo on node1.'", ""),
        ([100], "exit 1", ""),
    ],
)
def test_a_tenant_who_can_become_root_is_found(monkeypatch, tmp_path, groups, sudo, access):
    (tmp_path / "sudo").write_text(f"#!/bin/sh\n{sudo}\n")
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    monkeypatch.setattr(os, "getgid", lambda: 1000)
    monkeypatch.setattr(os, "getgroups", lambda: groups)
    monkeypatch.setattr("grp.getgrnam", lambda name: SimpleNamespace(gr_gid={"sudo": 27, "docker": 999}[name]))
    assert privileges.root_access() == access


def test_a_report_with_every_complaint_reaches_the_operator_uncut(monkeypatch, capfd):
    node, folder = "worker-gpu-h200-eu-north1-127", "/data/ada.lovelace@corp.example/slurmtune/scratch/research/doctor"
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    variables = {"USER": "ada.lovelace@corp.example", "CC": "false", "HF_HOME": f"/dev/null{folder}"}
    monkeypatch.setattr(os, "environ", variables | {privileges.VARIABLE: "is in the group sudo and docker"})
    hub = (
        "Could not get HuggingFaceTB/SmolLM2-135M-Instruct from the Hub: [Errno -3] Temporary failure in name "
        "resolution. Check the network of the node. A proxy or HF_ENDPOINT goes in the profile's env."
    )
    before_gpus = {
        "storage": ok("writable, with 1023.9 TiB free"),
        "caches": doctor.check_caches(),
        "sudo": doctor.check_sudo(),
        "runtime": doctor.check_runtime(needs_venv=True),
        "hub": failed(hub),
    }
    on_gpus = {
        "gpus": ok("NVIDIA RTX PRO 6000 Blackwell Server Edition, driver 570.172.08, CUDA 12.9"),
        "compiler": doctor.check_compiler(node),
        "all-reduce": ok("128 ranks on 16 nodes, 1.2 GB/s"),
        "network": doctor.check_network(nccl_log("Socket"), 1.2, 16, uses_nccl=True),
        "storage": failed(f"{node} does not share {folder}. Mount it on all nodes."),
    }
    for checks in (before_gpus, on_gpus):
        report, monitor = Report(checks=checks, fingerprint="0" * 16, next="train", final=True), RankMonitor([])
        channel.send({"rank": 0, "node": node, "report": report.wire()})
        for line in capfd.readouterr().out.splitlines():
            monitor.process_line(line)
        comment = truncated_json(monitor.report, REPORT_BYTES, packed)
        assert len(comment) <= REPORT_BYTES and read_report(comment) == report, json.dumps(monitor.report)
