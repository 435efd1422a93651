"""Where jobs get the trainer's dependencies. The operator brings the trainer's own code."""

from typing import Annotated, Literal

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.units import ClusterPath

_KINDS = ("managed", "python", "image")


class Managed(Model):
    cuda: Literal["12.6", "12.9", "13.0", "13.2", "cpu"] = "13.0"
    """The build of torch. 13.0 and 13.2 need NVIDIA's driver 580 or later. With an older one, take 12.6, or 12.9 for
    Blackwell GPUs."""
    torch_wheels: (
        Annotated[str, Field(max_length=512), matching(r"(/|https?://)\S*", "must be a URL or a path")] | None
    ) = None
    """A page or folder with torch's wheels, as for pip --find-links. Default: the package index for 13.0, and
    PyTorch's own site for the others."""


class Runtime(Model):
    rules = (
        Rule(
            "set at most one of managed, python and image",
            f"[{', '.join(f'has(self.{kind})' for kind in _KINDS)}].filter(given, given).size() <= 1",
            lambda self: sum(getattr(self, kind) is not None for kind in _KINDS) <= 1,
        ),
        Rule(
            "mounts applies only to image",
            "!has(self.mounts) || self.mounts.size() == 0 || has(self.image)",
            lambda self: self.image or not self.mounts,
        ),
    )

    managed: Managed | None = None
    """The default: prepare builds the locked environment in storage.cache, once."""
    python: ClusterPath | None = None
    """A Python, 3.11 or later, that has the packages of the trainer extra. {user} is filled in."""
    image: (
        Annotated[str, Field(max_length=512), matching(r"[^\s\x00]+", "must be an image as pyxis takes it")] | None
    ) = None
    """An image with those packages: REGISTRY#NAME:TAG, docker://REGISTRY/NAME:TAG, or the path of a .sqsh or .sif file.
    pyxis starts it where srun has that, and otherwise Apptainer. A .sif always goes to Apptainer."""
    mounts: list[ClusterPath] = Field([], max_length=32)
    """Folders that the image needs besides the profile's storage and the paths in a run. {user} is filled in."""
    vllm_python: ClusterPath | None = None
    """A Python that has vLLM, for endpoints. Default: prepare builds one in storage.cache, once."""
    node_python: ClusterPath | None = None
    """For managed and image: the nodes' own Python, 3.11 or later, which starts each job. Default: python3 on PATH."""
