"""Which savings a run uses. docs/performance.md describes each."""

import platform
from collections.abc import Mapping
from typing import Literal, NamedTuple

from slurmtune_api.results import Saving

Device = Literal["cpu", "fp32 gpu", "bf16 gpu"]
NEEDS_PACKING: tuple[Saving, ...] = ("sharedPrefix", "lastLayer", "flashAttention")


class Savings(NamedTuple):
    used: list[Saving]
    skipped: dict[Saving, str]

    def without(self, misfits: Mapping[Saving, str]) -> "Savings":
        skipped = self.skipped | {saving: why for saving, why in misfits.items() if saving in self.used}
        if "packing" in skipped:
            skipped |= {saving: "needs packing" for saving in NEEDS_PACKING if saving in self.used}
        return Savings([saving for saving in self.used if saving not in skipped], skipped)


def savings_for(misfits: Mapping[Saving, str], device: Device, *, adapter: bool, may_fold: bool) -> Savings:
    """Those that concern such a run. Folding takes a second copy of the weights, for which only a host has room."""
    folds = adapter and may_fold and device == "cpu" and not {"foldedLora", "fusedLora"} & misfits.keys()
    applies: dict[Saving, bool] = {
        "packing": True,
        "sharedPrefix": True,
        "lastLayer": True,
        "chunkedLoss": True,
        "fusedLora": adapter and not folds,
        "foldedLora": folds,
        "oneDnn": device == "cpu" and "oneDnn" not in misfits and platform.machine() == "x86_64",
        "flashAttention": device == "bf16 gpu",
    }
    return Savings([saving for saving, does in applies.items() if does], {}).without(misfits)
