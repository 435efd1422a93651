"""runtime.image through Apptainer.

An image is unpacked once, and jobs run from that folder. A .sif is mounted by a FUSE process in the job, which dies of
the signal that tells the job to save, and takes the image's files with it.
"""

import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from slurmtune_api.exits import Exit
from slurmtune_trainer.core.errors import InputError, StageError, is_disk_full
from slurmtune_trainer.core.files import remove
from slurmtune_trainer.core.offline import IF_NO_NETWORK, not_fetched
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.launcher.venvs import TEMPORARY, ensure, is_intact


def runs(image: str) -> bool:
    """Whether Apptainer runs it. pyxis comes first where srun has it, unless only Apptainer can read the image."""
    if image.endswith(".sif") or image.startswith(("oras://", "library://")) or os.path.isdir(image):  # noqa: PTH112
        return True
    if not shutil.which("apptainer") or image.endswith(".sqsh"):
        return False
    with suppress(OSError):
        return b"--container-image" not in subprocess.run(["srun", "--help"], capture_output=True).stdout
    return True


def unpacked(spec: Message, environment: dict[str, str], on_unpacking: Callable[[str], None] | None) -> Path:
    """The image's root folder. Without `on_unpacking` it must be there already, since GPUs would wait."""
    if not shutil.which("apptainer"):
        advice = "Add its folder to PATH in the profile's env, or load its module in sourceFiles."
        raise InputError("PackageMissing", f"runtime.image needs apptainer, which is not on the job's PATH. {advice}")
    image, cache = spec["runtime"]["image"], spec["cache"]
    source, version = _source(image), ""
    if is_local := source.startswith("/"):
        if os.path.isdir(source):  # noqa: PTH112 (never raises)
            return Path(source)
        if not os.access(source, os.R_OK):
            raise InputError("ImageNotFound", f"{source} cannot be read here. Correct the profile's runtime.image.")
        version = f"{(status := Path(source).stat()).st_size} {status.st_mtime_ns}"
    link = Path(cache, "images", hashlib.sha256(f"{source} {version} {platform.machine()}".encode()).hexdigest()[:16])
    if not is_intact(link, check_sizes=bool(on_unpacking)):
        if not on_unpacking:
            raise StageError(Exit.FILES_MISSING, "The image that prepare unpacked has changed or gone.")
        if spec.get("offline") and not is_local:
            raise not_fetched(f"The image {image}")
        on_unpacking("unpacking the image, which later runs will share")
        ensure(link, partial(_unpack, source, environment))
    return link.resolve() / "root"


def command(root: Path, mounts: list[str], home: str, *, with_gpus: bool) -> list[str]:
    # Without --no-eval, a shell would expand the variables' values.
    options = ["--no-eval", "--pwd=/", f"--home={home}", *(f"--bind={mount}" for mount in mounts)]
    return ["apptainer", "--quiet", "exec", *options, *["--nv"] * with_gpus, str(root)]


def variables(overriding: dict[str, str]) -> dict[str, str]:
    """An image's own variables override the job's, except for those with Apptainer's prefix."""
    # The home folder is mounted, and the packages in it are not the image's.
    inside = {"PYTHONNOUSERSITE": "1"} | overriding
    # On Lustre and GPFS, an overlay would be a FUSE process too.
    return {"APPTAINER_UNDERLAY": "1"} | {f"APPTAINERENV_{name}": value for name, value in inside.items()}


def _source(image: str) -> str:
    """pyxis writes REGISTRY#NAME:TAG."""
    return image if image.startswith("/") else ("" if "://" in image else "docker://") + image.replace("#", "/")


def _unpack(source: str, environment: dict[str, str], folder: Path) -> None:
    (temporary := folder / TEMPORARY).mkdir(parents=True)  # a node's /tmp is often too small for the layers
    build = ["apptainer", "build", "--sandbox", "--fix-perms", "--disable-cache", str(folder / "root"), source]
    environment = environment | {"APPTAINER_TMPDIR": str(temporary)}
    done = subprocess.run(build, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(output := done.stdout.decode(errors="replace"), end="", flush=True)
    if is_disk_full(RuntimeError(output.replace("no space", "No space").replace("disk quota", "Disk quota"))):
        raise StageError(Exit.DISK_FULL, "The image does not fit in storage.cache.")
    if done.returncode:
        cause = " ".join(output.rpartition("FATAL:")[2].split())[-300:]
        advice = "Check runtime.image." + ("" if source.startswith("/") else f" {IF_NO_NETWORK}")
        raise StageError(Exit.CRASHED, f"Apptainer could not unpack the image: {cause}. {advice}", reason="ImageFailed")
    remove(temporary)
