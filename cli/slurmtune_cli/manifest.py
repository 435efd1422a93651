"""Reads runs, sweeps and profiles from a file, and refuses what the API server would."""

import os
import re
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from slurmtune_api.advice import explain_error, foreign_settings
from slurmtune_api.base import Model, without_nulls
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.meta import Metadata
from slurmtune_api.profile import Gpus, ProfileSpec, SlurmProfile, StandaloneSpec, Storage
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.source import resolve_source
from slurmtune_operator.standalone.profile import StandaloneProfile, profile_path
from slurmtune_operator.sweep.grid import InvalidSweepError, Point, points
from slurmtune_trainer.core.errors import InputError

MODEL_PATHS = ("source", "adapter", "tokenizer", "chatTemplate")
_NO_ENDPOINT = {"backend": "pyslurm", "jwtKeySecretRef": dict.fromkeys(("namespace", "name", "key"), "unused")}
Read = TypeVar("Read", bound=Model)


class ManifestError(InputError):
    """The message names the place and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__("InvalidManifest", message)


class ProfileLimits(Model):
    """What a plan needs of a SlurmProfile."""

    gpus: Gpus = Gpus()
    storage: Storage | None = None


def read_runs(path: Path) -> list[FineTuneRun]:
    return runs_among(read_documents(path), path)


def runs_among(documents: list[dict[str, Any]], path: Path) -> list[FineTuneRun]:
    """Each after its parent and its teacher (fromRun)."""
    runs = [_run(document, path) for document in documents if document.get("kind") == "FineTuneRun"]
    by_name = {run.metadata.name: run for run in runs}
    if not runs:
        refuse_foreign_settings(documents, path)
    if not runs or len(by_name) < len(runs):
        raise ManifestError(f"{path} must hold a document with `kind: FineTuneRun`, and no two of one name")
    parents = {name: run.spec.earlier_runs & by_name.keys() for name, run in by_name.items()}
    try:
        return [by_name[str(name)] for name in TopologicalSorter(parents).static_order()]
    except CycleError as error:
        raise ManifestError(f"{path}: fromRun leads in a circle through {error.args[1][0]}") from error


def read_workloads(path: Path) -> list[Workload]:
    """Every run and endpoint, and the runs of every sweep."""
    documents, found = read_documents(path), list[Workload]()
    for document in documents:
        if (kind := document.get("kind")) == "FineTuneRun":
            found.append(_run(document, path))
        elif kind == "FineTuneSweep":
            sweep = _sweep(document, path)
            found += [FineTuneRun(metadata=sweep.metadata, spec=point.spec) for point in points_of(sweep)]
        elif kind == "FineTuneEndpoint":
            anchor_paths(document.get("spec"), path.absolute().parent)
            found.append(validated(FineTuneEndpoint, _as_written(document), path))
    if not found:
        refuse_foreign_settings(documents, path)
        raise ManifestError(f"{path} must hold a document with `kind: FineTuneRun`, FineTuneSweep or FineTuneEndpoint")
    return found


def refuse_foreign_settings(documents: list[dict[str, Any]], path: Path) -> None:
    if advice := [line for found in documents for line in foreign_settings(found)]:
        problem = f"{path} has no `kind: FineTuneRun`, and looks like another tool's settings (see docs/migrating.md):"
        raise ManifestError("\n  ".join([problem, *advice]))


def select_runs(runs: list[FineTuneRun], name: str | None) -> list[FineTuneRun]:
    if not (found := [run for run in runs if name in (None, run.metadata.name)]):
        raise ManifestError(f"there is no run {name}, only {', '.join(run.metadata.name for run in runs)}")
    return found


def read_sweeps(path: Path, name: str | None = None) -> list[FineTuneSweep]:
    """The sweeps that a command is meant for: none if the file holds a run, unless `name` is only a sweep's."""
    runs, sweeps = (_documents(path, kind) for kind in ("FineTuneRun", "FineTuneSweep"))
    if not sweeps or any(name in (None, name_of(run)) for run in runs):
        return []
    if not (chosen := [_sweep(document, path) for document in sweeps if name in (None, name_of(document))]):
        names = ", ".join(str(name_of(document)) for document in runs + sweeps)
        raise ManifestError(f"there is no run or sweep {name}, only {names}")
    if len({sweep.metadata.name for sweep in chosen}) < len(chosen):
        raise ManifestError(f"{path} holds two sweeps of one name")
    for sweep in chosen:  # before any of them has begun
        points_of(sweep)
    return chosen


def read_parents(path: Path) -> list[FineTuneRun]:
    """The runs that a sweep of this file may continue from."""
    return read_runs(path) if _documents(path, "FineTuneRun") else []


def points_of(sweep: FineTuneSweep) -> list[Point]:
    try:
        return points(sweep)
    except InvalidSweepError as error:
        raise ManifestError(f"the sweep {sweep.metadata.name} is wrong. {error}") from error


def read_limits(path: Path, name: str, *, required: bool) -> ProfileLimits:
    """On a login node they are its profile's, as for submit, unless the user chose the file."""
    if not required and profile_path().exists():
        path, required = profile_path(), True
    fields = _profile_spec(path, name, required=required)
    return validated(ProfileLimits, {key: fields[key] for key in ProfileLimits.model_fields if key in fields}, path)


def read_profile(path: Path, name: str, tenant: dict[str, str], is_chosen: bool) -> SlurmProfile:
    """For a cluster with no operator, so it needs neither `slurm` nor `tenants`. `tenant` stands in for those."""
    fields = _profile_spec(path, name, required=True) | {"slurm": _NO_ENDPOINT}
    if fields.keys() & (StandaloneSpec.model_fields.keys() - ProfileSpec.model_fields.keys()):  # as init writes it
        own = validated(StandaloneSpec, fields, path).for_user(tenant["user"])
        return StandaloneProfile(metadata=Metadata(name=name), spec=own)
    spec = validated(ProfileSpec, {"tenants": [tenant]} | fields, path)
    if is_chosen:
        spec.tenants = [own.model_copy(update={"user": tenant["user"]}) for own in spec.tenants]
    return SlurmProfile(metadata=Metadata(name=name), spec=spec)


def _profile_spec(path: Path, name: str, *, required: bool) -> dict[str, Any]:
    """The spec of the named profile, or of the file's only profile if the user chose the file."""
    profiles = _documents(path, "SlurmProfile")
    named = [one for one in profiles if name_of(one) == name]
    if not named and required and len(profiles) != 1:
        raise ManifestError(f"{path} must hold a SlurmProfile named {name}, or only one")
    spec = (named or profiles)[0].get("spec") if named or required else {}
    return spec if isinstance(spec, dict) else {}


def name_of(document: dict[str, Any]) -> object:
    return metadata.get("name") if isinstance(metadata := document.get("metadata"), dict) else None


def _documents(path: Path, kind: str) -> list[dict[str, Any]]:
    return [found for found in read_documents(path) if found.get("kind") == kind]


def read_documents(path: Path) -> list[dict[str, Any]]:
    try:
        documents = list(YAML(typ="safe").load_all(path.read_bytes()))
    except OSError as error:
        raise ManifestError(f"cannot read {path}: {error.strerror}") from error
    except YAMLError as error:
        raise ManifestError(f"{path} is not valid YAML: {error}") from error
    # A key with no value is absent, as for kubectl.
    return [without_nulls(found) for found in documents if isinstance(found, dict)]


def _run(document: dict[str, Any], path: Path) -> FineTuneRun:
    anchor_paths(document.get("spec"), path.absolute().parent)
    return validated(FineTuneRun, _as_written(document), path)


def _sweep(document: dict[str, Any], path: Path) -> FineTuneSweep:
    spec, folder = document.get("spec"), path.absolute().parent
    anchor_paths(spec.get("template") if isinstance(spec, dict) else None, folder)
    sweep = validated(FineTuneSweep, _as_written(document), path)
    for parameter in sweep.spec.parameters:
        parameter.values = [anchored_value(parameter.path, value, folder) for value in parameter.values]
    return sweep


def _as_written(document: dict[str, Any]) -> dict[str, Any]:
    """What a cluster added to an exported resource means nothing here."""
    document.pop("status", None)
    if isinstance(metadata := document.get("metadata"), dict):
        document["metadata"] = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
    return document


def anchored_value(parameter: str, value: Any, folder: Path) -> Any:
    """A parameter's value, treated as it would be at its place in a spec."""
    steps, spec = re.findall(r"\[|(?<!\[)\b\w+", parameter), deepcopy(value)
    for step in reversed(steps):
        spec = [spec] if step == "[" else {step: spec}
    anchor_paths(spec, folder)
    for step in steps:
        spec = spec[0 if step == "[" else step]
    return spec


def validated(kind: type[Read], document: dict[str, Any], path: Path) -> Read:
    try:
        return kind.model_validate(document, extra="forbid", by_name=False, by_alias=True)
    except ValidationError as error:
        lines = [explain_error(found, kind) for found in error.errors()]
        raise ManifestError("\n  ".join([f"{path} is wrong:", *lines])) from error


def anchor_paths(spec: Any, folder: Path) -> None:
    """Makes relative paths absolute. The spec is not validated yet, so any part may have the wrong type."""
    if not isinstance(spec, dict):
        return
    evaluation = spec.get("evaluation")
    places = [(dataset, "source") for part in (spec, evaluation) for dataset in _entries(part, "datasets")]
    places += [(dataset, "source") for dataset in _entries(spec.get("data"), "validation")]
    if isinstance(distill := spec.get("distill"), dict) and isinstance(teacher := distill.get("teacher"), dict):
        places += [(teacher, field) for field in ("source", "adapter")]
    for holder, field in places + [(spec.get("model"), field) for field in MODEL_PATHS]:
        if isinstance(holder, dict) and isinstance(source := holder.get(field), str) and source:
            holder[field] = resolve_source(source, folder)
    # These are never Hub ids.
    graders = _entries(spec.get("rft"), "rewards") + _entries(evaluation, "graders")
    grader_files = [grader for grader in graders if _names_a_file(grader.get("source"), folder)]
    for holder in grader_files + _entries(evaluation, "benchmarks"):
        if isinstance(source := holder.get("source"), str) and source and "://" not in source:
            holder["source"] = resolve_source(source if source.startswith(("/", "~")) else f"./{source}", folder)


def _entries(holder: Any, field: str) -> list[dict[str, Any]]:
    entries = holder.get(field) if isinstance(holder, dict) else None
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _names_a_file(source: Any, folder: Path) -> bool:
    """Whether a grader's source is a path, and not its code."""
    is_one_line = isinstance(source, str) and "\n" not in source
    return is_one_line and (source.endswith(".py") or os.path.isfile(folder / source))  # noqa: PTH113 (never raises)
