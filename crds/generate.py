"""Writes the CRDs beside this file and into the operator's chart. Run it with `make crds`."""

import io
from pathlib import Path

from ruamel.yaml import YAML

from slurmtune_api.crd import definitions

HERE = Path(__file__).parent
CHART = HERE.parent / "charts/slurmtune/crds"

yaml = YAML()
yaml.width = 4096
yaml.representer.ignore_aliases = lambda _: True
for name, definition in definitions().items():
    yaml.dump(definition, text := io.StringIO())
    document = f"# Generated from the models in slurmtune_api by `make crds`.\n{text.getvalue()}"
    for folder in (HERE, CHART):
        (folder / name).write_text(document, encoding="utf-8")
