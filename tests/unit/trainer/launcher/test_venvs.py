import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from slurmtune_trainer.core.errors import InputError, StageError
from slurmtune_trainer.launcher import runtimes, venvs
from slurmtune_trainer.launcher.venvs import is_intact, locked

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fill(tmp_path_factory):
    """A real environment, with pip as its one package."""
    subprocess.run([sys.executable, "-m", "venv", made := tmp_path_factory.mktemp("venv")], check=True)
    return lambda folder: shutil.copytree(made, folder, symlinks=True)


def delete(pattern):
    return lambda link: next(link.glob(pattern)).unlink()


def delete_all_files(link):
    for path in [path for path in link.resolve().rglob("*") if not path.is_dir()]:
        path.unlink()


DAMAGE = {
    "a module": delete("lib/*/site-packages/pip/_internal/cache.py"),
    "python": delete("bin/python"),
    "a record": delete("lib/*/site-packages/pip-*/RECORD"),
    "all files": delete_all_files,
    "the folder": lambda link: shutil.rmtree(link.resolve()),
}


def as_an_earlier_release_built_it(link, fill):
    fill(folder := link.with_name(f"{link.name}-earlier"))
    link.symlink_to(folder.name)
    os.utime(folder, (0, 0))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("build", [venvs.ensure, as_an_earlier_release_built_it])
def test_an_environment_that_lost_files_is_built_again_and_its_folder_is_left(tmp_path, fill, build, damage):
    build(link := tmp_path / "env", fill)
    damaged = link.resolve()
    DAMAGE[damage](link)
    assert not is_intact(link, check_sizes=False)
    venvs.ensure(link, fill)
    assert is_intact(link) and link.resolve() != damaged
    assert damaged.exists() == (damage != "the folder")


@pytest.mark.parametrize("build", [venvs.ensure, as_an_earlier_release_built_it])
def test_an_intact_environment_is_kept_whatever_its_bytecode_until_a_file_is_cut_short(tmp_path, fill, build):
    build(link := tmp_path / "env", fill)
    venvs.ensure(link, pytest.fail)
    for folder in list(link.glob("**/__pycache__")):
        shutil.rmtree(folder)
    venvs.ensure(link, pytest.fail)
    next(link.glob("lib/*/site-packages/pip/__init__.py")).write_text("")
    assert not is_intact(link)


def test_only_a_build_that_was_abandoned_long_ago_is_removed(tmp_path, fill):
    for name in ("abandoned", "underway"):
        (tmp_path / f"env-{name}/tmp").mkdir(parents=True)
    os.utime(tmp_path / "env-abandoned/tmp", (0, 0))
    venvs.ensure(tmp_path / "env", fill)
    assert [path.parent.name for path in tmp_path.glob("*/tmp")] == ["env-underway"]


def test_a_python_with_no_venv_module_is_not_retried(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    with pytest.raises(InputError, match="python3-venv"):
        venvs.install([], tmp_path / "env")


def job_spec(cache, stage, **evaluation):
    spec = {"cache": str(cache), "stage": stage, "runtime": {"managed": {"cuda": "cpu"}}, "evaluation": evaluation}
    return spec | {"ranks": 1, "cpusPerRank": 1}


def test_only_jobs_that_use_benchmarks_get_a_second_environment_over_the_usual_one(tmp_path, fill, monkeypatch):
    monkeypatch.setattr(venvs, "install", lambda rounds, folder: fill(folder))
    asks = {"benchmarks": [{"task": "mmlu"}]}
    usual, second = needed = venvs.environments_for(job_spec(tmp_path, "prepare", **asks))
    for spec in (job_spec(tmp_path, "train", **asks), job_spec(tmp_path, "evaluate", benchmarks=[])):
        assert list(venvs.environments_for(spec)) == [usual] == [venvs.managed_link(tmp_path, {"cuda": "cpu"})]

    venvs.ensure(usual, fill)
    with pytest.raises(StageError, match="have gone"):
        runtimes.command(job_spec(tmp_path, "evaluate", **asks), {})
    venvs.ensure(second, needed[second])
    (next(usual.glob("lib/*/site-packages")) / "of_the_usual_one.py").touch()
    python = runtimes.command(job_spec(tmp_path, "evaluate", **asks), {})[-3]
    assert python == str(second / "bin/python")
    subprocess.run([python, "-c", "import of_the_usual_one"], check=True)


def test_the_lock_for_benchmarks_has_the_extra_and_replaces_no_other_package():
    usual, added = ({pin.partition(" ;")[0] for pin in lock} for lock in (locked(), locked(venvs.BENCHMARKS_LOCK)))
    assert f"lm-eval=={version('lm_eval')}" in added, "run `make lock`"
    assert not {pin.partition("==")[0] for pin in added - usual} & {pin.partition("==")[0] for pin in usual}
