"""The cluster's files, through a shell on a machine that has them."""

import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from slurmtune_cli.cluster.errors import CommandError


class Files:
    def __init__(self, route: str, prefix: list[str]) -> None:
        """`prefix` runs a command there, and `route` names the way in messages."""
        self._route, self._prefix = route, prefix

    def command(self, script: str, *arguments: str) -> list[str]:
        """Scripts are constants. Paths reach them as $1 and so on, never as text to be run."""
        return [*self._prefix, "sh", "-c", script, "slurmtune", *arguments]

    def output(self, script: str, *arguments: str) -> bytes:
        with self.open(script, *arguments) as (_, output):
            return output.read()

    def is_folder(self, path: str) -> bool:
        return self.output('[ ! -d "$1" ] || echo there', path).strip().endswith(b"there")

    @contextmanager
    def open(self, script: str, *arguments: str, writes: bool = False) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The script's input and output. If it fails, that is the cause of whatever went wrong with them."""
        with tempfile.TemporaryFile() as errors, self.start(script, *arguments, errors=errors) as process:
            assert process.stdin and process.stdout
            try:
                if not writes:
                    process.stdin.close()
                yield process.stdin, process.stdout
                process.stdin.close()
                process.stdout.read()
                process.wait()
            finally:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                code = process.poll()
                process.kill()
                with suppress(BrokenPipeError):
                    process.stdin.close()
                if code and code > 0:
                    errors.seek(0)
                    stderr = errors.read().decode(errors="replace").strip().splitlines()
                    lines = [line for line in stderr if not line.startswith(("command terminated", "Warning: "))]
                    raise CommandError(f"through {self._route}: {lines[0] if lines else f'exit status {code}'}")

    def start(self, script: str, *arguments: str, errors: IO[bytes] | int) -> subprocess.Popen[bytes]:
        command, pipe = self.command(script, *arguments), subprocess.PIPE
        try:
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)
        except FileNotFoundError:
            raise CommandError(f"this needs {command[0]} on PATH") from None


class SshFiles(Files):
    def __init__(self, host: str) -> None:
        super().__init__(f"ssh {host}", [])
        self._host = host

    def command(self, script: str, *arguments: str) -> list[str]:
        shell = shlex.join(super().command(script, *arguments))
        return ["ssh", "-T", "-o", "ConnectTimeout=20", "--", self._host, shell]


class LocalFiles(Files):
    """This machine's own."""

    def __init__(self) -> None:
        super().__init__("this machine's shell", [])
