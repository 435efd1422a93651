"""Runs Slurm's commands, untouched by the caller's settings for them."""

import asyncio
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress

from slurmtune_operator.slurm.errors import RefusedError, error_number
from slurmtune_operator.slurm.protocol import OutageError

_ANSWER_SECONDS = 30
# Defaults for the commands, and all that a job inherits from Slurm.
_SETTINGS = re.compile(r"_?(SLURM|SLURMD|SPANK|SBATCH|SRUN|SALLOC|SQUEUE|SINFO|SCONTROL|SCANCEL|SACCT|SACCTMGR)_.*")
_FINDS_THE_CLUSTER = re.compile(r"SLURM_(CONF|CONF_SERVER|SACK_.*)")
_NO_ANSWER = re.compile(
    r"Unable to (contact|connect|establish)|Socket timed out|Zero Bytes|[Aa]uthentication|Communication \w+ failure"
    r"|Message \w+ failure|Unexpected (message|missing)|Connection (refused|reset|timed)|Rate limit|standby mode"
    r"|Incompatible versions|Transport endpoint|fatal: "
)
# sbatch on a full queue, and scancel on a job in transition, say so and then sleep for minutes.
_RETRIES = re.compile(rb"^s\w+: .*(,| and) retrying\.?$", re.MULTILINE)


def outage(cause: str) -> OutageError:
    return OutageError("SlurmUnreachable", f"Slurm does not answer ({cause}).")


async def call(program: str, *arguments: str, stdin: bytes = b"", pass_fds: Sequence[int] = ()) -> str:
    """What the command prints. Raises RefusedError if Slurm said no, and OutageError if it said nothing."""
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            program, *arguments, stdin=pipe, stdout=pipe, stderr=pipe, env=_environment(), cwd="/", pass_fds=pass_fds
        )
    except OSError as error:
        advice = "Put Slurm's commands on PATH"
        raise OutageError("SlurmUnreachable", f"{program} cannot be run ({error.strerror}). {advice}.") from error
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            printed, complaint = await _communicate(process, stdin)
    except TimeoutError:
        raise outage(f"{program} took over {_ANSWER_SECONDS} seconds") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if not process.returncode:
        return printed.decode(errors="replace")
    text = _plain(complaint) or f"{program} ended with code {process.returncode}"
    if _NO_ANSWER.search(text) or (process.returncode < 0 and not _RETRIES.search(complaint)):
        raise outage(text)
    raise RefusedError(error_number(text), text)


async def squeue(fields: Sequence[str], *filters: str) -> list[dict[str, str]]:
    separator = _separator()
    columns = ",".join(f"{field}:0{separator}" for field in fields)
    return _rows(await call("squeue", "--noheader", "--all", f"--Format={columns}", *filters), fields, separator)


async def sacct(fields: Sequence[str], *filters: str) -> list[dict[str, str]]:
    separator = _separator()
    options = ["--noheader", "--parsable", f"--delimiter={separator}", f"--format={','.join(fields)}"]
    return _rows(await call("sacct", *options, *filters), fields, separator)


async def sacctmgr(fields: Sequence[str], *query: str) -> list[dict[str, str]]:
    """Nothing where there is no accounting to ask."""
    with suppress(OutageError, RefusedError):
        printed = await call("sacctmgr", "--noheader", "--parsable", "show", *query, f"format={','.join(fields)}")
        return _rows(printed, fields, "|")
    return []


def _separator() -> str:
    """A job's name and Comment may hold any character, but cannot hold what is made up after them."""
    return f"|{secrets.token_hex(8)}|"


def _rows(printed: str, fields: Sequence[str], separator: str) -> list[dict[str, str]]:
    """The first field is one word, so that a row's newline, or a wrapper's banner, can be told from it."""
    *cells, _ = printed.split(separator)
    if len(cells) % len(fields):
        raise outage("its answer is cut short")
    rows = [dict(zip(fields, cells[at:], strict=False)) for at in range(0, len(cells), len(fields))]
    return [row | {fields[0]: row[fields[0]].rpartition("\n")[2]} for row in rows]


def _environment() -> dict[str, str]:
    kept = (name for name in os.environ if _FINDS_THE_CLUSTER.fullmatch(name) or not _SETTINGS.fullmatch(name))
    return {name: os.environ[name] for name in kept} | {"LC_ALL": "C", "TZ": "UTC0"}


async def _communicate(process: asyncio.subprocess.Process, stdin: bytes) -> tuple[bytes, bytes]:
    assert process.stdin and process.stdout and process.stderr

    async def complaint(stream: asyncio.StreamReader) -> bytes:
        text = b""
        while more := await stream.read(2**16):
            if _RETRIES.search(text := text + more):
                with suppress(ProcessLookupError):
                    process.kill()
                break
        return text

    process.stdin.write(stdin)
    process.stdin.close()
    printed, said, _ = await asyncio.gather(process.stdout.read(), complaint(process.stderr), process.wait())
    return printed, said


def _plain(complaint: bytes) -> str:
    prefix = r"^(s\w+: )?(error: )?(Batch job submission failed: )?"
    lines = [re.sub(prefix, "", line).strip(" .") for line in complaint.decode(errors="replace").splitlines()]
    return "; ".join(dict.fromkeys(filter(None, lines)))[-600:]
