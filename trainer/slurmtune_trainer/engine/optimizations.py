"""Which optimizations a run uses. docs/performance.md describes each."""

import platform
from collections.abc import Mapping
from typing import Literal, NamedTuple

from slurmtune_api.results import Optimization

Device = Literal["cpu", "fp32 gpu", "bf16 gpu"]
NEEDS_PACKING: tuple[Optimization, ...] = ("sharedPrefix", "lastLayer", "flashAttention")


class Optimizations(NamedTuple):
    used: list[Optimization]
    skipped: dict[Optimization, str]

    def without(self, unsupported: Mapping[Optimization, str]) -> "Optimizations":
        skipped = self.skipped | {name: why for name, why in unsupported.items() if name in self.used}
        if "packing" in skipped:
            skipped |= {optimization: "needs packing" for optimization in NEEDS_PACKING if optimization in self.used}
        return Optimizations([optimization for optimization in self.used if optimization not in skipped], skipped)


def optimizations_for(unsupported: Mapping[Optimization, str], device: Device, *, adapter: bool) -> Optimizations:
    """The optimizations that apply to this device and method, less those that the model does not support."""
    applies: dict[Optimization, bool] = {
        "packing": True,
        "sharedPrefix": True,
        "lastLayer": True,
        "chunkedLoss": True,
        "fusedLora": adapter,
        "oneDnn": device == "cpu" and "oneDnn" not in unsupported and platform.machine() == "x86_64",
        "flashAttention": device == "bf16 gpu",
    }
    return Optimizations([optimization for optimization, does in applies.items() if does], {}).without(unsupported)
