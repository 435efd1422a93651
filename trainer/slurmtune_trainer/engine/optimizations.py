"""Which optimizations a run uses. docs/performance.md describes each."""

import platform
from collections.abc import Mapping
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Literal, NamedTuple

from slurmtune_api.results import Optimization

Device = Literal["cpu", "fp32 gpu", "bf16 gpu"]
NEEDS: dict[Optimization, Optimization] = {  # each comes after the one that it needs
    "sharedPrefix": "packing",
    "lastLayer": "packing",
    "flashAttention": "packing",
    "linearAttention": "packing",
    "latestFlashAttention": "flashAttention",
    "decodeGraph": "packing",
}


class Optimizations(NamedTuple):
    used: list[Optimization]
    skipped: dict[Optimization, str]

    def without(self, unsupported: Mapping[Optimization, str]) -> "Optimizations":
        skipped = self.skipped | {name: why for name, why in unsupported.items() if name in self.used}
        for optimization, needed in NEEDS.items():
            if optimization in self.used and needed in skipped:
                skipped[optimization] = f"needs {needed}"
        return Optimizations([optimization for optimization in self.used if optimization not in skipped], skipped)


def optimizations_for(
    unsupported: Mapping[Optimization, str], device: Device, *, adapter: bool, generates: bool = False
) -> Optimizations:
    """The optimizations that apply to this device and method, less those that the model does not support."""
    applies: dict[Optimization, bool] = {
        "packing": True,
        "sharedPrefix": True,
        "lastLayer": True,
        "chunkedLoss": True,
        "fusedLora": adapter,
        "groupedExperts": "groupedExperts" not in unsupported,
        "oneDnn": device == "cpu" and "oneDnn" not in unsupported and platform.machine() == "x86_64",
        "flashAttention": device == "bf16 gpu",
        "linearAttention": device == "bf16 gpu" and "linearAttention" not in unsupported,
        # Not by the kind of GPU, since all ranks must try the same optimizations.
        "latestFlashAttention": device == "bf16 gpu" and bool(installed_flash_versions()),
        "decodeGraph": generates and device != "cpu",
    }
    return Optimizations([optimization for optimization, does in applies.items() if does], {}).without(unsupported)


def installed_flash_versions() -> list[int]:
    """Beyond torch's own 2. Version 4 is known by its distribution, as version 2's has a module of the same name."""
    installed = {3: find_spec("flash_attn_interface"), 4: any(distributions(name="flash-attn-4"))}
    return [version for version, found in installed.items() if found]
