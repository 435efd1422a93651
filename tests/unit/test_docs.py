"""The manual's examples are real."""

import json
import re

import jsonschema
import pytest
from ruamel.yaml import YAML

from localcluster.machine import PROJECT
from slurmtune_api.kinds import KINDS
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.recipe import is_hub_id
from slurmtune_api.run import FineTuneRun
from slurmtune_cli.manifest import anchor_paths, read_runs
from slurmtune_operator.run.failures import POLICIES
from slurmtune_operator.sweep.grid import points
from slurmtune_trainer.data.formats.registry import to_example
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.tasks.base import task_for
from support.objects import profile_manifest, run_manifest

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md")), PROJECT / "examples/README.md"]
MANUAL = "".join(path.read_text() for path in PAGES)
RUN_EXAMPLES = [path for path in sorted(PROJECT.glob("examples/*.yaml")) if "kind: FineTuneRun" in path.read_text()]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def _check(document):
    if "kind" not in document:
        _check_values(document)
        return
    subject = KINDS[document["kind"]].model_validate(document, extra="forbid")
    assert subject.kind != "FineTuneSweep" or points(subject)


def _check_values(values):
    chart = "finetune-run" if "runs" in values else "slurmtune"
    jsonschema.validate(values, json.loads((PROJECT / "charts" / chart / "values.schema.json").read_text()))
    for spec in values.get("runs", {}).values():
        assert FineTuneRun.model_validate(run_manifest(**values.get("defaults", {}) | spec), extra="forbid")
    spec = values.get("profile", {}).get("spec", {}) | {"tenants": values.get("tenants", [])}
    assert SlurmProfile.model_validate(profile_manifest(**spec), extra="forbid")


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.partition(":")[0])
def test_manifests_and_parts_of_specs_are_valid(block):
    document = YAML(typ="safe").load(block)
    anchor_paths(document.get("spec", document), PROJECT)  # as the command line does
    if {"runtime", "sourceFiles"} & document.keys():  # a part of a profile
        document = profile_manifest(**document)
    _check(document if {"kind", "tenants", "runs", "profile"} & document.keys() else run_manifest(**document))


@pytest.mark.parametrize("block", blocks("json"), ids=lambda block: block.split('"')[1])
def test_sample_rows_are_read(block):
    assert any(vars(to_example(json.loads(block))).values())


@pytest.mark.parametrize("path", RUN_EXAMPLES, ids=lambda path: path.name)
def test_the_example_runs_are_valid_listed_and_have_their_data(path):
    assert f"`{path.name}`" in (PROJECT / "examples/README.md").read_text()
    for spec, dataset in ((run.spec, dataset) for run in read_runs(path) for dataset in run.spec.datasets):
        assert is_hub_id(dataset.source) or list(items_of(dataset, need_answer=task_for(spec).needs_answers))


@pytest.mark.parametrize("name", ["profile", "sweep", "endpoint", "values/slurmtune", "values/finetune-run"])
def test_the_other_examples_are_valid(name):
    _check(YAML(typ="safe").load(PROJECT / f"examples/{name}.yaml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_guide_builds_the_image_that_the_chart_asks_for():
    version = YAML(typ="safe").load(PROJECT / "charts/slurmtune/Chart.yaml")["appVersion"]
    assert set(re.findall(r"/slurmtune-operator:([\d.]+)", MANUAL)) == {version}


@pytest.mark.parametrize("reason", POLICIES)
def test_every_failure_is_in_the_manual_with_its_limit(reason):
    row = next(line for line in MANUAL.splitlines() if line.startswith("| `") and f"`{reason}`" in line.split("|")[1])
    assert not POLICIES[reason].limit or f"| {POLICIES[reason].limit} |" in row


def test_every_reason_that_the_source_gives_is_in_troubleshooting():
    files = [path for folder in ("operator", "trainer", "cli") for path in (PROJECT / folder).rglob("*.py")]
    given = re.findall(r'(?:Error\(\s*|reason=)"((?:[A-Z][a-z]+)+)"', "".join(path.read_text() for path in files))
    page = (PROJECT / "docs/troubleshooting.md").read_text()
    assert given and {reason for reason in given if f"`{reason}`" not in page} == set()


def test_the_readme_leads_to_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [page.name for page in PROJECT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
