"""Reads rows as a source, and follows a refusal's advice as a user would."""

import argparse
import csv
import re
import shlex
from typing import NamedTuple

import pytest
from ruamel.yaml import YAML

from slurmtune_api.recipe import Dataset
from slurmtune_cli.source import add_source_arguments, dataset_of
from slurmtune_trainer.core.errors import InputError
from slurmtune_trainer.data.sources.dataset import items_of
from slurmtune_trainer.data.sources.findings import Findings


class Read(NamedTuple):
    examples: list
    warnings: list
    skipped: list
    format: str

    @property
    def texts(self):
        return [[message["content"] for message in example.messages] for example in self.examples]


def write_csv(path, rows):
    """Like pandas, it writes a list or a dictionary in Python's notation."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def read(path, kind="conversations", need_answer=True, **fields):
    dataset, skipped = Dataset(source=str(path), **fields), []
    findings = Findings(dataset, lambda location, cause: skipped.append((int(location.split()[-1]), cause)))
    examples = [example for _, _, example in items_of(dataset, kind, need_answer=need_answer, findings=findings)]
    return Read(examples, findings.warnings(), skipped, findings.format)


def advice_for(path, kind="conversations", **fields):
    """The settings of each line that the refusal offers. Its flags must say the same."""
    with pytest.raises(InputError) as raised:
        read(path, kind, **fields)
    parser, offered = argparse.ArgumentParser(), []
    add_source_arguments(parser)
    for line, flags in re.findall(r"`([^`]+)` \(on the command line, (.*?)\)\.(?: |$)", str(raised.value)):
        offered.append(settings := YAML(typ="safe").load("%YAML 1.1\n---\n" + line))
        assert dataset_of(parser.parse_args([str(path), *shlex.split(flags)])) == Dataset(source=str(path), **settings)
    assert offered, str(raised.value)
    return offered
