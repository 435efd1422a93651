"""Lets a local run save and stop when its terminal closes."""

import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


@contextmanager
def hangup_as_interrupt() -> Iterator[None]:
    """Inside, SIGHUP acts as Ctrl-C unless nohup ignores it, and output that nobody can read is dropped."""
    if (previous := signal.getsignal(signal.SIGHUP)) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    out, err = (cast(TextIO, _DroppingStream(stream)) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        signal.signal(signal.SIGHUP, previous)
        out.flush()
        err.flush()


class _DroppingStream:
    """Writes can fail before the signal arrives, so its handler would be too late to redirect them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
