"""GitHub's workflows pass actionlint, and the release's steps that need no GitHub do their job."""

import shutil
from importlib.metadata import version

import pytest
from ruamel.yaml import YAML

from localcluster.machine import PROJECT, ClusterError, run
from support.planes import programs

pytestmark = pytest.mark.xdist_group("chart")
WORKFLOWS = PROJECT / ".github/workflows"
VERSION = version("slurmtune")


def run_step(name, folder, **variables):
    jobs = YAML(typ="safe").load(WORKFLOWS / "release.yaml")["jobs"].values()
    (script,) = [step["run"] for job in jobs for step in job.get("steps", []) if step.get("id") == name]
    environment = {"PATH": f"{programs()}:/usr/bin:/bin", "HOME": str(folder)} | variables
    run("bash", "-eo", "pipefail", "-c", script, cwd=folder, env=environment)


def test_actionlint_finds_nothing():
    assert run(programs() / "actionlint", *WORKFLOWS.iterdir(), cwd=PROJECT) == ""


def test_only_the_projects_version_is_released(tmp_path):
    github = {"GITHUB_REPOSITORY": "Acme/SlurmTune", "GITHUB_OUTPUT": str(tmp_path / "output")}
    with pytest.raises(ClusterError, match=r'pyproject\.toml must have version = "99\.0\.0"'):
        run_step("version", PROJECT, GITHUB_REF_NAME="v99.0.0", **github)
    run_step("version", PROJECT, GITHUB_REF_NAME=f"v{VERSION}", **github)
    assert (tmp_path / "output").read_text().split() == [f"version={VERSION}", "registry=ghcr.io/acme/slurmtune"]


def test_the_released_chart_names_the_released_image(tmp_path):
    shutil.copytree(PROJECT / "charts", tmp_path / "charts")
    run_step("charts", tmp_path, REGISTRY="ghcr.io/acme/slurmtune")
    runs, operator = sorted(tmp_path.glob("dist/*"))
    assert runs.name == f"finetune-run-{VERSION}.tgz"
    assert f'image: "ghcr.io/acme/slurmtune/operator:{VERSION}"' in run(programs() / "helm", "template", operator)
