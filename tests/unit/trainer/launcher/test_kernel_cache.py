"""Kernels are compiled on the node, and reach later jobs through shared storage."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from slurmtune_trainer.launcher import kernel_cache
from slurmtune_trainer.launcher.environment import task_environment
from slurmtune_trainer.launcher.kernel_cache import node_local_kernels

RANK = """
from slurmtune_trainer.launcher import kernel_cache, rank
kernel_cache._MIN_FREE_BYTES = 0
def work():
{}
rank.run_and_exit(work)
"""
COMPILES = """
    import torch
    torch.compile(lambda x: x.cos() + 1)(torch.ones(8))
    print("hits:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"], flush=True)
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MIN_FREE_BYTES", 0)
    return {"stage": "train", "gpus": 1, "hardware": {}, "cache": f"{tmp_path}/shared", "nodeLocal": f"{tmp_path}/node"}


@pytest.fixture
def job(spec, monkeypatch):
    def start(**variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(os, "environ", task_environment(spec))
        return node_local_kernels(spec)

    return start


def compile_like_triton(name):
    (folder := Path(os.environ["TRITON_CACHE_DIR"], name)).mkdir(parents=True)
    (folder / "k.cubin").write_text(name)
    (folder / "__grp__k.json").write_text(json.dumps({"child_paths": {"k.cubin": str(folder / "k.cubin")}}))


def cached():
    groups = Path(os.environ["TRITON_CACHE_DIR"]).glob("*/__grp__k.json")
    return {Path(json.loads(group.read_text())["child_paths"]["k.cubin"]).read_text() for group in groups}


def run_rank(spec, work):
    variables = {"SLURMTUNE_ORDER": json.dumps(spec), "SLURMD_NODENAME": "node", "PATH": os.environ["PATH"]}
    return subprocess.run([sys.executable, "-c", RANK.format(work)], env=variables, capture_output=True, text=True)


def test_kernels_are_written_on_the_node_and_later_jobs_find_them(job, spec):
    with pytest.raises(InterruptedError), job():
        assert all(
            os.environ[name].startswith(spec["nodeLocal"]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        )
        compile_like_triton("first")
        assert not Path(spec["cache"], "kernels").exists()
        raise InterruptedError
    with job():
        compile_like_triton("second")
    with job(SLURM_NODEID="1"):
        assert cached() == {"first", "second"}
    assert [file.suffix for file in Path(spec["cache"], "kernels").iterdir()] == [".zip"]
    assert list(Path(spec["nodeLocal"]).iterdir()) == []


def test_a_damaged_archive_is_replaced(job, spec, caplog):
    with job():
        compile_like_triton("first")
    (archive,) = Path(spec["cache"], "kernels").iterdir()
    archive.write_bytes(archive.read_bytes()[:-30])
    with job():
        assert cached() == set() and "Compiling anew" in caplog.text
        compile_like_triton("second")
    with job():
        assert cached() == {"second"}


def test_an_archive_that_cannot_be_written_fails_nothing(job, spec, caplog):
    with job():
        compile_like_triton("first")
        Path(spec["cache"]).mkdir(exist_ok=True)
        Path(spec["cache"], "kernels").touch()
    assert "cannot be written" in caplog.text


def test_a_node_with_no_room_gives_the_rank_a_shared_folder_of_its_own(job, spec, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MIN_FREE_BYTES", 2**70)
    with job():
        assert os.environ["TRITON_CACHE_DIR"].startswith(f"{spec['cache']}/kernels/slurmtune-kernels-")


def test_the_users_own_caches_are_kept(job):
    with job(TRITON_HOME="/mine", TORCHINDUCTOR_CACHE_DIR="/mine"):
        assert (os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ.get("TRITON_CACHE_DIR")) == ("/mine", None)


def test_a_killed_ranks_folder_is_removed_and_a_running_ranks_is_not(spec, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    with node_local_kernels(spec):
        running = set(Path(spec["nodeLocal"]).iterdir())
        assert run_rank(spec, "    import os; os.kill(os.getpid(), 9)").returncode == -9
        assert set(Path(spec["nodeLocal"]).iterdir()) > running
        assert run_rank(spec, "    pass").returncode == 0
        assert set(Path(spec["nodeLocal"]).iterdir()) == running


@pytest.mark.slow
@pytest.mark.extended
def test_inductor_reuses_what_an_earlier_job_compiled_elsewhere(spec):
    assert "hits: 0" in run_rank(spec, COMPILES).stdout
    assert "hits: 1" in run_rank(spec | {"nodeLocal": f"{spec['nodeLocal']}2"}, COMPILES).stdout


@pytest.mark.parametrize(
    ("stage", "own", "expected"),
    [
        ("train", {}, "expandable_segments:True"),
        ("train", {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, "backend:native"),
        ("train", {"PYTORCH_ALLOC_CONF": "backend:native"}, None),
        ("serve", {}, None),
    ],
)
def test_cudas_allocator_expands_its_segments_unless_the_user_says_otherwise(spec, monkeypatch, stage, own, expected):
    monkeypatch.setattr(os, "environ", own)
    assert task_environment(spec | {"stage": stage}).get("PYTORCH_CUDA_ALLOC_CONF") == expected
