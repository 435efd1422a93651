"""Compute nodes with no network. Their jobs read what `slurmtune fetch` has put in the cache. Standard library only."""

import os
from pathlib import Path

from slurmtune_trainer.core.errors import InputError

_VARIABLE = "SLURMTUNE_FETCHED"
IF_NO_NETWORK = "If nodes have no network, set offline: true in the profile, and run slurmtune fetch FILE."


def copies_in(cache: Path) -> Path:
    return cache / "fetched"


def offline_variables(cache: str) -> dict[str, str]:
    """Libraries that try the network would wait minutes for it."""
    return {_VARIABLE: str(copies_in(Path(cache))), "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}


def offline_copies() -> Path | None:
    """The folder of copies, in a job of an offline profile."""
    return Path(folder) if (folder := os.getenv(_VARIABLE)) else None


def not_fetched(what: str) -> InputError:
    advice = "On a login node, run slurmtune fetch FILE with this manifest, and then slurmtune rerun."
    return InputError("NotFetched", f"{what} is not in the cache, and the profile is offline. {advice}")
