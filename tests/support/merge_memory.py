"""Measures a merge, in a process of its own."""

import ctypes
import re
from pathlib import Path

from slurmtune_trainer.modeling import merge

_M_MMAP_THRESHOLD = -3


def peak_of_merge(base, adapter, recipe, to):
    """The bytes that a merge of one layer at a time adds to this process's resident memory, mapped files included."""
    merge._PART_BYTES = 1
    # glibc always returns blocks of a real layer's size. Ones this small it would keep, more in one run than another.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    merge.write_merged(base, adapter, recipe, to, in_16_bits=True)
    return _resident("VmHWM") - before


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
