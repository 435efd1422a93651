"""The job script and the launcher as Slurm starts them, with stand-ins for srun, scontrol and the tasks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from slurmtune_api.exits import Exit
from slurmtune_api.report import read_report
from slurmtune_trainer.core.errors import as_stage_error
from slurmtune_trainer.launcher.environment import task_environment
from support.scenario import Scenario, training

pytestmark = pytest.mark.slow
DONE = """echo '@slurmtune {"rank": 0, "node": "node1", "end": {"code": 0}}'"""


@pytest.fixture
def run_job(tmp_path):
    def run(task=DONE, log=None, before="", runtime=None, **profile):
        profile |= {"storage": {"root": str(tmp_path / "root")}, "runtime": runtime or {"python": sys.executable}}
        (tmp_path / "job.sh").write_text(Scenario(profile).request.script)  # prepare's, which stores the code
        for name, body in {"srun": task, "scontrol": f'printf %s "${{3#Comment=}}" >{tmp_path}/comment'}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment = training(profile).request.environment | {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "localhost"}
        environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
        with Path(log or tmp_path / "log").open("w") as output:
            command = ["/bin/sh", "-c", f"{before}\nexec /bin/sh {tmp_path}/job.sh"]
            return subprocess.run(command, env=environment, stdout=output, stderr=output).returncode

    return run


def test_source_files_set_up_the_tasks_in_order(run_job, tmp_path):
    files = {
        "modules.sh": "module() { [[ $1 == load && -n $HOME ]] && export NCCL_NET=$2; }",
        "it's $(a b).sh": "set -eu; module load gIB; set +e; false",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert run_job(f'echo "$NCCL_NET"; {DONE}', sourceFiles=[str(tmp_path / name) for name in files]) == Exit.DONE
    assert (tmp_path / "log").read_text() == "gIB\n"


def test_a_source_file_that_is_missing_or_exits_is_named(run_job, tmp_path):
    file = tmp_path / "nccl.sh"
    assert run_job(sourceFiles=[str(file)]) == Exit.WRONG_INPUT
    report = read_report((tmp_path / "comment").read_text())
    assert report.reason == "SourceFileNotFound" and str(file) in report.message
    file.write_text("exit 0")
    assert run_job(sourceFiles=[str(file)]) == Exit.WRONG_INPUT
    assert f"{file}, of sourceFiles, ended the job" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("task", "has_room", "code"),
    [(DONE, False, Exit.DONE), ("exit 135", False, Exit.DISK_FULL), ("exit 135", True, Exit.CRASHED)],
)
def test_a_full_log_fails_no_work_and_explains_a_crash(run_job, task, has_room, code):
    assert run_job(f"echo Step 1; {task}", log=None if has_room else "/dev/full") == code


def test_a_disk_with_no_room_for_the_trainers_code_is_full(run_job):
    full = 'mkdir -p "${SLURMTUNE_CODE%/*}"; ln -s /dev/full "$SLURMTUNE_CODE.7"'
    assert run_job(before=full) == Exit.DISK_FULL


def test_a_gpu_job_whose_environment_is_damaged_goes_back_to_prepare(run_job):
    assert run_job(runtime={"nodePython": sys.executable}) == Exit.FILES_MISSING


LIBRARIES = """
import json, datasets, torch.hub, wandb.env
from huggingface_hub import constants as hub
from torch._inductor.runtime.cache_dir_utils import cache_dir
from transformers.utils import HF_MODULES_CACHE
from pip._internal.locations import USER_CACHE_DIR
folders = [hub.HF_HUB_CACHE, hub.HF_XET_CACHE, hub.HF_ASSETS_CACHE, HF_MODULES_CACHE, datasets.config.HF_DATASETS_CACHE]
folders += [torch.hub.get_dir(), cache_dir(), wandb.env.get_cache_dir(), wandb.env.get_data_dir(), USER_CACHE_DIR]
print(json.dumps([list(map(str, folders)), hub.HF_TOKEN_PATH]))
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    def of(gpus=0, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            return task_environment({"cache": f"{tmp_path}/cache", "gpus": gpus, "hardware": {}})

    return of


def test_libraries_cache_in_the_profiles_storage_and_still_find_the_users_login(environment, tmp_path):
    (token := tmp_path / "home/.cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("hf_mine")
    printed = subprocess.check_output([sys.executable, "-c", LIBRARIES], env=environment(HOME=f"{tmp_path}/home"))
    folders, token_path = json.loads(printed)
    assert [folder for folder in folders if not folder.startswith(f"{tmp_path}/cache/")] == []
    assert token_path == str(token)


def test_a_missing_home_is_replaced_and_a_sites_own_cache_is_kept(environment, tmp_path):
    given = environment(HOME="/nonexistent", HF_HOME="/models", CUDA_CACHE_PATH="/local")
    assert given["HOME"] == f"{tmp_path}/cache/home" and Path(given["HOME"]).is_dir()
    assert (given["HF_HOME"], given["CUDA_CACHE_PATH"], given.get("HF_HUB_CACHE")) == ("/models", "/local", None)


def test_only_a_job_with_gpus_asks_enroot_for_a_driver(environment):
    asked = [environment(gpus, NVIDIA_VISIBLE_DEVICES="all")["NVIDIA_VISIBLE_DEVICES"] for gpus in (0, 1)]
    assert asked == ["void", "all"]


def test_a_cache_that_hf_xet_cannot_write_is_not_the_networks_fault():
    error = RuntimeError("Data processing error: I/O error: Read-only file system (os error 30)")
    assert as_stage_error(error).code == Exit.NOT_WRITABLE
