"""With GPU_TESTS_SECONDS, a test that would begin too late is skipped. The self-test's table ends the output."""

import math
import os
import time

import pytest

from slurmtune_trainer.stages.selftest.table import table
from support.selftest import RESULTS

_BEGAN = time.monotonic()
_SHARE_OF_SELFTEST = 0.8


def pytest_runtest_setup(item):
    share = _SHARE_OF_SELFTEST if item.path.name == "test_doctor_cases.py" else 1
    if time.monotonic() - _BEGAN > share * float(os.getenv("GPU_TESTS_SECONDS", math.inf)):
        pytest.skip("no time is left. Choose these with K")


def pytest_terminal_summary(terminalreporter, config):
    if results := config.stash.get(RESULTS, None):
        terminalreporter.write_line("\n".join(["", *table(results)]))
