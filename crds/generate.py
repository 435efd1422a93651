"""Writes the CRDs beside this file. Run it with `make crds`."""

from pathlib import Path

from ruamel.yaml import YAML

from slurmtune_api.crd import definitions

yaml = YAML()
yaml.width = 4096
yaml.representer.ignore_aliases = lambda _: True
for name, definition in definitions().items():
    with (Path(__file__).parent / name).open("w") as file:
        file.write("# Generated from the models in slurmtune_api by `make crds`.\n")
        yaml.dump(definition, file)
