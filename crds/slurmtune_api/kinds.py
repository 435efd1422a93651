"""The kinds, by their names, and how a stored object is read."""

from typing import Any, TypeVar, cast

from pydantic import ValidationError

from slurmtune_api.base import Json, describe_error
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.meta import Metadata, Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep

Workload = FineTuneRun | FineTuneEndpoint
"""What has Slurm jobs of its own."""
Subject = Workload | FineTuneSweep
SHORT_NAMES: dict[str, type[Subject]] = {"ftr": FineTuneRun, "fts": FineTuneSweep, "fte": FineTuneEndpoint}
KINDS: dict[str, type[Resource]] = {kind.__name__: kind for kind in SHORT_NAMES.values()}
KINDS[SlurmProfile.__name__] = SlurmProfile
UNREADABLE = "Unreadable"
Stored = TypeVar("Stored", bound=Resource)

_RUN, _SECRET = {"model": {"source": "/"}, "datasets": [{"source": "/"}]}, {"namespace": "x", "name": "x", "key": "x"}
_PLACEHOLDERS: dict[type[Resource], Json] = {
    FineTuneRun: _RUN,
    FineTuneSweep: {"template": _RUN, "parameters": [{"path": "x", "values": [0]}]},
    FineTuneEndpoint: {"model": {"source": "/"}, "apiKeySecretRef": _SECRET},
    SlurmProfile: {"slurm": {"url": "http://x", "tokenSecretRef": _SECRET}, "tenants": [], "storage": {"root": "/"}},
}
_STEER_A_LIVE_JOB = ("profile", "suspend", "budget", "retries")


def read_stored(kind: type[Stored], found: Json) -> Stored:
    """Never fails on what the API server has stored, as under the CRDs of another release.

    A status loses its invalid parts. An invalid spec is replaced by a placeholder, with enough to stop a job.
    """
    try:
        return kind.model_validate(found)
    except ValidationError as error:
        errors = [one for one in error.errors() if one["loc"][:1] != ("status",)]
    models: dict[str, Any] = {name: field.annotation for name, field in kind.model_fields.items()}
    status, damaged = models["status"].salvage(found.get("status", {}))
    if damaged:
        status.observed_generation = -1  # so that it is written anew
    kept = {field: found["spec"][field] for field in _STEER_A_LIVE_JOB if field in found["spec"]}
    spec, _ = models["spec"].salvage(_PLACEHOLDERS[kind] | kept if errors else found["spec"])
    parts: Json = {"metadata": Metadata.model_validate(found["metadata"]), "spec": spec, "status": status}
    subject = cast(Stored, kind.model_construct(**parts))
    if errors:
        subject._unreadable = f"slurmtune cannot read this {kind.__name__}: {describe_error(errors[0])}. Correct it."
    return subject
