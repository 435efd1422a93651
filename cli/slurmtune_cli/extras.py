"""Checks for the packages that only some commands need."""

from importlib.util import find_spec

from slurmtune_trainer.core.errors import InputError


def require_trainer() -> None:
    if not all(map(find_spec, ("torch", "peft", "trl", "datasets"))):
        raise InputError("PackageMissing", "this needs the trainer extra: pip install '.[trainer]' in its folder")
