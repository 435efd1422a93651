"""The profile file, whose presence makes the commands use Slurm directly."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from slurmtune_api.base import Json, describe_error, without_nulls
from slurmtune_api.profile import SlurmProfile, StandaloneSpec
from slurmtune_operator.slurm.commands import caller
from slurmtune_operator.standalone.records import DamagedError, Records

_RECORD = "profile"


class ProfileError(Exception):
    """The file cannot be used. The message says why."""


class StandaloneProfile(SlurmProfile):
    spec: StandaloneSpec

    @classmethod
    def of(cls, document: Json, user: str, *, strict: bool = True) -> "StandaloneProfile":
        spec = document.get("spec")
        if isinstance(spec, dict) and isinstance(tenants := spec.get("tenants"), list):
            filled = [{"user": "caller"} | tenant if isinstance(tenant, dict) else tenant for tenant in tenants]
            document = document | {"spec": spec | {"tenants": filled}}
        named = {"metadata": {"name": "default"}} | document
        profile = cls.model_validate(named, extra="forbid" if strict else "ignore")
        profile.spec = profile.spec.for_user(user)
        return profile

    @property
    def user(self) -> str:
        return self.spec.tenant("default").user


def profile_path() -> Path:
    folder = Path(os.getenv("XDG_CONFIG_HOME", ""))
    return (folder if folder.is_absolute() else Path(os.path.expanduser("~/.config"))) / "slurmtune/profile.yaml"  # noqa: PTH111


def load_profile(path: Path | None = None) -> StandaloneProfile:
    """For the caller, whatever users the file names."""
    path = path or profile_path()
    try:
        documents = [found for found in YAML(typ="safe").load_all(path.read_bytes()) if found is not None]
    except OSError as error:
        raise ProfileError(f"cannot read {path}: {error.strerror}") from error
    except YAMLError as error:
        raise ProfileError(f"{path} is not valid YAML: {error}") from error
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ProfileError(f"{path} must hold one SlurmProfile. Delete it, and slurmtune init writes a new one")
    try:
        return StandaloneProfile.of(without_nulls(documents[0]), caller())
    except ValidationError as error:
        raise ProfileError(f"{path}: {describe_error(error.errors()[0])}") from None


def save_profile(records: Records, profile: StandaloneProfile) -> None:
    """For the controller's job, whose node may not have the user's home."""
    content = {"profile": profile.choices(), "user": profile.user}
    try:
        records.update(_RECORD, lambda _: content)
    except DamagedError:
        records.clear(_RECORD)
        records.update(_RECORD, lambda _: content)


def saved_profile(records: Records) -> StandaloneProfile | None:
    with suppress(DamagedError, LookupError, ValidationError):
        if saved := records.read(_RECORD):
            return StandaloneProfile.of(saved.content["profile"], saved.content["user"], strict=False)
    return None
