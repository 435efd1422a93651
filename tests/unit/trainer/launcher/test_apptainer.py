"""Which program starts an image, and with what. e2e/test_offline_site.py runs the real Apptainer."""

import pytest

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.launcher import apptainer, runtimes


@pytest.fixture
def install(tmp_path, monkeypatch):
    def program(name, says=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{says}'\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return program


def spec_of(folder, image, **changes):
    places = dict.fromkeys(("directory", "scratch", "cache"), str(folder / "run"))
    spec = {"stage": "train", "runtime": {"image": image}, "gpus": 2, "ranks": 2, "cpusPerRank": 1, "hardware": {}}
    return spec | places | {"recipe": {}, "evaluation": {}} | changes


def test_pyxis_keeps_every_image_that_it_could_start(install):
    install("srun")
    assert not apptainer.runs("host#name:1") and apptainer.runs("/a.sif")
    install("apptainer")
    assert apptainer.runs("host#name:1") and not apptainer.runs("/a.sqsh")
    install("srun", "  --container-image=[USER@]...")
    assert not apptainer.runs("docker://host/name:1") and apptainer.runs("/a.sif")


def test_gpus_folders_and_variables_reach_the_container(install, tmp_path):
    install("apptainer")
    (held_out := tmp_path / "held-out").mkdir()
    recipe = {"data": {"validation": [{"source": f"{held_out}/rows.jsonl"}]}}
    spec = spec_of(tmp_path, str(tmp_path), recipe=recipe, variables=["TOKEN", "PATH"])
    command = runtimes.command(spec, environment := {"HOME": "/home", "TOKEN": "hunter2", "PATH": "/host"})
    assert {"--nv", f"--bind={held_out}", f"--bind={tmp_path}/run"} <= set(command) and "hunter2" not in str(command)
    assert environment["APPTAINERENV_TOKEN"] == "hunter2" and "APPTAINERENV_PATH" not in environment
    assert "--nv" not in runtimes.command(spec | {"gpus": 0}, environment)


def test_a_job_with_gpus_pulls_nothing(install, tmp_path):
    install("apptainer")
    with pytest.raises(StageError) as raised:
        runtimes.command(spec_of(tmp_path, "host#name:1"), {})
    assert raised.value.code == Exit.FILES_MISSING
