"""One rank's files of a checkpoint: copied to host memory at once, and written to the disk while training goes on."""

import hashlib
import io
import os
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed import checkpoint
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter

from slurmtune_api.units import GIB
from slurmtune_trainer.core.files import sync
from slurmtune_trainer.training.distributed import ProcessGroup

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")
_MAX_FILE_BYTES = 2 * GIB  # torch keeps a copy of all of a file's tensors on the host until it is closed
_SHARE_OF_HOST_MEMORY = 1 / 3
_MEBIBYTES_WITHOUT_SLURM = 8192


class Snapshot:
    def __init__(self, state: dict[str, Any], folder: Path, group: ProcessGroup, own_bytes: float) -> None:
        """All ranks make theirs together. What is too large for the host's memory goes straight to the disk."""
        self._folder, self._rank, self._memory = folder, group.rank, _InMemory()
        writer = FileSystemWriter(folder, single_file_per_rank=own_bytes < _MAX_FILE_BYTES, sync_files=False)
        if own_bytes <= _SHARE_OF_HOST_MEMORY * _host_bytes():
            writer.fs = self._memory
        try:
            checkpoint.save(state, storage_writer=writer, process_group=group.host_group)  # type: ignore[attr-defined]
        except checkpoint.CheckpointException as failed:  # type: ignore[attr-defined]
            # It is a BaseException, and only wraps the failed rank's error.
            raise next(iter(failed.failures.values()))[0] from None

    def write(self) -> dict[str, str]:
        """Returns each file's checksum, once all are safe on the disk."""
        while self._memory.files:
            path, content = self._memory.files.popitem()
            path.write_bytes(content.getbuffer())
        own = [*self._folder.glob(f"__{self._rank}_*"), *([] if self._rank else [self._folder / ".metadata"])]
        for path in own:
            sync(path)
        return {path.name: sha256(path) for path in own}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _host_bytes() -> int:
    """The host memory that Slurm gave this rank."""
    mebibytes = int(os.getenv("SLURM_MEM_PER_CPU", "0")) * int(os.getenv("SLURM_CPUS_PER_TASK", "1"))
    return (mebibytes or _MEBIBYTES_WITHOUT_SLURM) * 2**20


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """Closing would drop the content."""


class _InMemory(FileSystem):
    def __init__(self) -> None:
        self.files: dict[Path, _Buffer] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        yield self.files.setdefault(Path(path), _Buffer())

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        self.files[Path(new_path)] = self.files.pop(Path(path))
