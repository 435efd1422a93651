import runpy
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from localcluster.machine import PROJECT
from slurmtune_api.crd import definitions
from slurmtune_api.kinds import KINDS
from slurmtune_api.units import format_duration, seconds, size_bytes
from slurmtune_trainer.launcher.venvs import locked
from support.refusals import REFUSALS


def test_the_crds_and_the_reference_match_the_models():
    for path, content in runpy.run_path(PROJECT / "crds/generate.py")["generated"]().items():
        assert path.read_text() == content, "run `make crds`"


def test_the_managed_runtime_has_the_versions_that_are_tested():
    pins = [line.partition(" ;")[0] for line in (PROJECT / "requirements.lock").read_text().splitlines()]
    own = {line.partition(" ;")[0] for line in locked()}
    assert own <= set(pins), "run `make lock`"
    wanted = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["trainer"]
    assert {package.partition(">")[0] for package in wanted} <= {pin.partition("==")[0] for pin in own}


def undescribed(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")


@pytest.mark.parametrize("name", definitions())
@pytest.mark.parametrize("part", ["spec", "status"])
def test_every_field_is_described(name, part):
    schema = definitions()[name]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"][part]
    assert list(undescribed(schema, part)) == []


@pytest.mark.parametrize(("manifest", "words"), REFUSALS.values(), ids=REFUSALS)
def test_the_models_refuse(manifest, words):
    with pytest.raises(ValidationError, match=words):
        KINDS[manifest["kind"]].model_validate(manifest)


def test_units():
    assert [seconds(text) for text in ("90s", "1h30m", "2d")] == [90, 5400, 172800]
    assert [size_bytes(text) for text in ("1.5Gi", "512Mi", "2G")] == [3 * 2**29, 2**29, 2 * 10**9]


@given(st.integers(0, 10**7))
def test_a_shown_duration_reads_back_to_within_its_smaller_unit(total):
    assert 0 <= total - seconds(format_duration(total)) <= total / 24
