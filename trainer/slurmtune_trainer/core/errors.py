"""Errors that end a stage, and their exit codes. Standard library only."""

import errno
import re
import traceback
from pathlib import Path

from slurmtune_api.exits import Exit


class StageError(Exception):
    """An expected failure. It needs no traceback: the message says what happened and what to do."""

    def __init__(self, code: Exit, message: str, *, reason: str | None = None, location: str | None = None) -> None:
        super().__init__(f"{location}: {message}" if location else message)
        self.code = code
        self.reason = reason
        self.location = location


class InputError(StageError):
    """A mistake in the user's input, so a retry would fail again."""

    def __init__(self, reason: str, message: str, *, location: str | None = None) -> None:
        super().__init__(Exit.WRONG_INPUT, message, reason=reason, location=location)


def as_stage_error(error: Exception) -> StageError | None:
    """Maps an exception to an expected failure. None means a crash."""
    if isinstance(error, StageError):
        return error
    # Matched by name, so that this module needs no torch.
    if type(error).__name__ == "OutOfMemoryError":
        return StageError(
            Exit.GPU_OUT_OF_MEMORY,
            "The GPU ran out of memory even with one row at a time. "
            "Lower data.maxLength, or use qlora, or more or larger GPUs.",
        )
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return StageError(Exit.HOST_OUT_OF_MEMORY, "The job ran out of host memory. Raise resources.memoryPerGpu.")
    if is_disk_full(error):
        where = getattr(error, "filename", None) or "the run's storage"
        return StageError(Exit.DISK_FULL, f"There is no room left for {where}. Free some space.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return StageError(Exit.NOT_WRITABLE, f"Cannot use {error.filename}: {error.strerror}. Fix its permissions.")
    # hf_xet writes files from Rust, and its errors have only the OS message, with no errno.
    if found := re.search(r"(Permission denied|Read-only file system) \(os error", str(error)):
        return StageError(Exit.NOT_WRITABLE, f"A library cannot use its files: {found[1]}. Run slurmtune doctor.")
    return None


def is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    # safetensors and pyarrow write files outside Python, and their errors have only the OS message.
    if any(words in str(error) for words in ("No space left on device", "Disk quota exceeded")):
        return True
    return isinstance(error.__context__, OSError) and is_disk_full(error.__context__)


def raised_at(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0][:200]
