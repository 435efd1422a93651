"""Brings what a result needs onto this machine, once."""

from pathlib import Path

from slurmtune_api.base import digest
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.units import format_size
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.cluster.files import Files, LocalFiles
from slurmtune_cli.cluster.pull import fetch
from slurmtune_cli.cluster.results import Result, names_in
from slurmtune_cli.output import print_message
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import atomic_write
from slurmtune_trainer.core.integrity import Kind, find_damage
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.hub import model_files
from slurmtune_trainer.hub.fingerprint import weights_digest, weights_intact
from slurmtune_trainer.hub.model_files import ModelFiles

_LISTING = r"""cd -- "$1" && exec find -L . -maxdepth 1 -type f -printf '%s %T@ %f\n'"""


def model_files_of(result: Result, prepared: Prepared, step: int | None, cache: Path) -> ModelFiles:
    kind: Kind = "model" if prepared.recipe.tuning == "full" else "adapter"
    if step is None and kind not in names_in(result.files, result.folder):
        raise CommandError(f"{result.name} has no {kind} yet. --step takes one of its snapshots, if it keeps any")
    source = f"{result.folder}/{kind}" if step is None else result.snapshot(step)
    own = _here(result.files, source, cache, f"the {kind}")
    if damage := find_damage(own, kind):
        raise CommandError(f"{source} is damaged: {damage}. Rerun {result.name} to make it again")
    if kind == "model":
        return ModelFiles(own, own)
    return ModelFiles(_base(result, prepared, cache), own, adapter=own)


def _base(result: Result, prepared: Prepared, cache: Path) -> Path:
    """The very weights that the adapter was trained on."""
    start, model = prepared.start, prepared.recipe.model
    if isinstance(result.files, LocalFiles) and weights_intact(start):
        return Path(start.model)
    if start.commit and not model.from_scratch:
        spec = BaseModelSpec(source=model.source, revision=start.commit, trust_remote_code=model.trust_remote_code)
        try:
            model_files.fetch_weights(spec, files := model_files.find(spec))
        except StageError:  # the cluster may have a way to the Hub, or a token, that this machine lacks
            print_message(f"The Hub does not give {model.source} to this machine.")
        else:
            return files.model
    source = start.original or start.model  # the adapter holds the rows of any new tokens
    base = _here(result.files, source, cache, "the base model")
    is_hashed_alone = not (start.adapter or model.from_scratch)
    if is_hashed_alone and weights_digest(ModelFiles(base, base), cache) != start.digest:
        raise CommandError(f"{source} has changed since {result.name} was trained on it. Put it back, or rerun")
    return base


def _here(files: Files, folder: str, cache: Path, what: str) -> Path:
    if not names_in(files, folder):
        raise CommandError(f"{what} is no longer at {folder}")
    if isinstance(files, LocalFiles):
        return Path(folder)
    listing = sorted(files.output(_LISTING, folder).decode(errors="replace").splitlines())
    sizes = {name: int(size) for size, _, name in (line.split(" ", 2) for line in listing)}
    has_safetensors = any(name.endswith(".safetensors") for name in sizes)
    spare = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack") if has_safetensors else ()
    names = [name for name in sizes if not name.endswith(spare)]
    # By sizes and dates, since training again under one fingerprint does not give the very same weights.
    if not (target := cache / "chat" / digest([folder, listing])).exists():
        print_message(f"Fetching {what} ({format_size(sum(sizes[name] for name in names))}) into {target}")
        with atomic_write(target) as draft:
            fetch(files, folder, names, draft)
    return target
