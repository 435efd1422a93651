"""Users import slurmtune_api, so a name that a release defined stays in its module, if only as an alias."""

from importlib import import_module
from pathlib import Path

import pytest

RELEASED = dict(line.split(": ") for line in Path(__file__).with_name("released_names.txt").read_text().splitlines())


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_is_still_importable(module):
    imported = import_module(f"slurmtune_api.{module}")
    assert [name for name in RELEASED[module].split() if not hasattr(imported, name)] == []
