"""On a login node, Secrets come from the caller's environment: each from the variable that it fills."""

import os
from base64 import b64decode
from contextlib import suppress
from copy import deepcopy

from slurmtune_api.base import Json
from slurmtune_api.kinds import Subject, Workload
from slurmtune_api.placement import EnvVar, SecretKeySelector
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_cli.cluster.base import Cluster
from slurmtune_cli.cluster.errors import CommandError
from slurmtune_cli.manifest import ManifestError, points_of
from slurmtune_operator.run.job_spec import variables_of
from slurmtune_trainer.core.errors import InputError

HUB_TOKEN = EnvVar.model_validate(
    {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "environment", "key": "HF_TOKEN"}}}
)
Values = dict[tuple[str, str], str]
"""By the Secret's name and key."""


def with_hub_token(cluster: Cluster, subject: Subject, document: Json) -> Json:
    """Passes on the caller's HF_TOKEN. It is kept, so that the same file is no edit from a shell that lacks it."""
    token = os.getenv(HUB_TOKEN.name, _kept(cluster, "environment", HUB_TOKEN.name))
    if not token or any(variable.name == HUB_TOKEN.name for variable in _variables(cluster, subject)):
        return document
    document = deepcopy(document)
    spec = document["spec"].get("template", document["spec"])
    spec["env"] = [*spec.get("env", []), HUB_TOKEN.wire()]
    return document


def from_environment(cluster: Cluster, subject: Subject, given: Values) -> Values:
    """What is to be stored for it, beside `given`. Names the variables that are neither set nor kept from before."""
    found, sources, wanted = Values(), dict[tuple[str, str], str](), dict[tuple[str, str], str]()
    for variable in _variables(cluster, subject):
        if not variable.value_from:
            continue
        place = (variable.value_from.secret_key_ref.name, variable.value_from.secret_key_ref.key)
        wanted.setdefault(place, variable.name)
        if place not in given and (value := os.getenv(variable.name)):
            if not _is_text(value):
                raise InputError("SecretNotText", f"{variable.name} is not UTF-8 text")
            if found.setdefault(place, value) != value:
                problem = f"{sources[place]} and {variable.name} differ, but name one key of the Secret {place[0]}"
                raise InputError("InvalidManifest", f"{problem}. Give each a key of its own")
            sources[place] = variable.name
    known = found | given
    if missing := [name for place, name in wanted.items() if place not in known and _kept(cluster, *place) is None]:
        raise InputError(
            "SecretNotFound",
            f"{subject.metadata.name} needs {' and '.join(dict.fromkeys(missing))} from your environment. Export "
            f"{'them' if len(set(missing)) > 1 else 'it'}, and try again",
        )
    is_forgotten = os.getenv(HUB_TOKEN.name) == "" and _kept(cluster, "environment", HUB_TOKEN.name)
    return found | ({("environment", HUB_TOKEN.name): ""} if is_forgotten else {})


def as_documents(values: Values) -> list[Json]:
    return [
        {"kind": "Secret", "metadata": {"name": name}, "stringData": {key: values[name, key]}} for name, key in values
    ]


def values_in(secret: Json) -> Values:
    try:
        name = secret["metadata"]["name"]
        data = {key: b64decode(text, validate=True).decode() for key, text in secret.get("data", {}).items()}
        values = {(name, key): value for key, value in (data | secret.get("stringData", {})).items()}
        for (name, key), value in values.items():
            SecretKeySelector(name=name, key=key)
            value.encode()
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ManifestError("a Secret needs a valid name, and text in stringData or text as base64 in data") from None
    return values


def _variables(cluster: Cluster, subject: Subject) -> list[EnvVar]:
    workloads: list[Workload] = []
    if isinstance(subject, FineTuneSweep):
        workloads += [FineTuneRun(metadata=subject.metadata, spec=point.spec) for point in points_of(subject)]
    else:
        workloads.append(subject)
    sites = {name: cluster.site(name) for name in {one.spec.profile for one in workloads}}
    return [variable for one in workloads for variable in variables_of(one, sites[one.spec.profile])]


def _kept(cluster: Cluster, name: str, key: str) -> str | None:
    with suppress(CommandError):
        return cluster.secret(name, key)
    return None


def _is_text(value: str) -> bool:
    return value.encode(errors="ignore").decode() == value
