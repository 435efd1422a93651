"""When Python's garbage collector runs. At its usual pace it takes 40% of the time that importing torch does."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL, _RARELY = gc.get_threshold()[0], 100_000


def collect_rarely() -> None:
    gc.set_threshold(_RARELY)


@contextmanager
def collecting_as_usual() -> Iterator[None]:
    """For training, where a reference cycle may hold a step's activations."""
    before = gc.get_threshold()
    gc.set_threshold(_USUAL)
    try:
        yield
    finally:
        gc.set_threshold(*before)
