"""Runs a slurmtune command in this process, which has already paid for importing torch."""

import io
import json
import logging
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from slurmtune_cli.main import main


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def slurmtune(*arguments):
    log = logging.getLogger("slurmtune_trainer")
    with (
        patch("sys.argv", ["slurmtune", *map(str, arguments)]),
        patch.multiple(log, handlers=[], propagate=True, level=log.level),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        return Done(main(), out.getvalue(), err.getvalue())
