"""Runs, sweeps and endpoints, with their events and Secrets, as one user's records. They behave as in Kubernetes."""

import re
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from slurmtune_api.base import API_VERSION, Json, describe_error, without_nulls
from slurmtune_api.kinds import KINDS, SHORT_NAMES, read_stored
from slurmtune_api.meta import Metadata, Resource
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SWEEP_LABEL, FineTuneSweep
from slurmtune_operator.ports import ConflictError, Event, InvalidObjectError, Key
from slurmtune_operator.run.site import Site
from slurmtune_operator.standalone.folders import claim_folder
from slurmtune_operator.standalone.profile import StandaloneProfile
from slurmtune_operator.standalone.records import DamagedError, Records, StoreError

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_KEPT_EVENTS = 100
Change = Callable[[Json], Json]


def now() -> datetime:
    return datetime.now(UTC)


def store_folder(profile: StandaloneProfile) -> Path:
    """One for each user, since each runs jobs only as themselves."""
    return Path(profile.spec.storage.root.replace("{user}", profile.user), f".slurmtune-{profile.user}")


class Store:
    """Methods raise StoreError, or InvalidObjectError for what the user has to change."""

    def __init__(self, profile: StandaloneProfile, clock: Callable[[], datetime] = now) -> None:
        self.profile, self.clock, self.records = profile, clock, Records(store_folder(profile))
        self.damaged: dict[Key, str] = {}
        """What listings have left out, and why."""
        self.may_recover: set[Key] = set()
        """Of those, the ones whose file system failed."""
        self.edits = 0
        """How many this process has made as a user."""

    def get(self, kind: type[Resource], namespace: str, name: str) -> Json | None:
        """Raises DamagedError if it is there and cannot be read."""
        key = Key(namespace, name, kind.__name__)
        self.damaged.pop(key, None)
        self.may_recover.discard(key)
        try:
            record = self.records.read(_record_name(key)) if _is_possible(key) else None
            return record and _document(key, record.version, record.content)
        except DamagedError as error:
            self.damaged[key] = f"{error}. Restore it, or delete the {kind.__name__} {name}"
            self.may_recover |= {key} if error.may_pass else set()
            raise DamagedError(self.damaged[key], error.version) from error

    def all(self, kind: type[Resource], namespace: str | None = None, sweep: str | None = None) -> list[Json]:
        """Of every namespace, if none is given. Leaves out those that are `damaged`."""
        found = []
        for place in [namespace] if namespace else self.records.names(kind.plural()):
            for name in self.records.names(f"{kind.plural()}/{place}") if _NAMESPACE.fullmatch(place) else []:
                with suppress(DamagedError):
                    found.append(self.get(kind, place, name))
        return [one for one in found if one and sweep in (None, one["metadata"].get("labels", {}).get(SWEEP_LABEL))]

    def everything(self) -> dict[Key, Json]:
        return {key_of(found): found for kind in SHORT_NAMES.values() for found in self.all(kind)}

    def apply(self, document: Json, namespace: str = "default", *, dry_run: bool = False) -> None:
        """As kubectl apply does: what the last document had and this one lacks goes, and other edits stay."""
        document = without_nulls(document)
        if (kind := KINDS.get(document.get("kind", ""))) not in SHORT_NAMES.values():
            raise InvalidObjectError("only a FineTuneRun, a FineTuneSweep or a FineTuneEndpoint can be stored")
        if not isinstance(document.get("metadata"), dict):
            raise InvalidObjectError(f"the {document['kind']} needs metadata with a name")
        given = {"namespace": namespace} | document["metadata"]
        metadata = {part: given[part] for part in ("name", "namespace", "labels", "annotations") if part in given}
        wanted = document | {"apiVersion": document.get("apiVersion", API_VERSION), "metadata": metadata}
        wanted.pop("status", None)
        self._check(wanted)
        key = key_of(wanted)
        applied = {"metadata": {"labels": {}, "annotations": {}} | metadata, "spec": wanted["spec"]}

        def change(before: Json | None) -> Json:
            if not before:
                return {"object": self.created(wanted, dry_run=dry_run), "applied": applied}
            stored = _document(key, "", before)
            if stored["metadata"].get("deletionTimestamp"):
                raise InvalidObjectError(f"{key.name} is being deleted. Submit it again once its job has ended")
            edited = _merged(_merged(stored, _removals(before.get("applied", {}), applied)), applied)
            return {"object": self._edited(stored, edited), "applied": applied}

        assert kind
        self.get(kind, key.namespace, key.name)
        if dry_run:
            change(record.content if (record := self.records.read(_record_name(key))) else None)
        else:
            self.records.update(_record_name(key), change)
            self.edits += 1

    def patch(self, kind: type[Resource], namespace: str, name: str, changes: Json) -> None:
        """A JSON merge patch of its spec, labels and annotations. None removes a field."""
        self._edit(Key(namespace, name, kind.__name__), lambda stored: _merged(stored, changes))

    def replace_spec(self, kind: type[Resource], namespace: str, name: str, spec: Json) -> None:
        self._edit(Key(namespace, name, kind.__name__), lambda stored: stored | {"spec": without_nulls(spec)})

    def delete(self, kind: type[Resource], namespace: str, name: str) -> None:
        """It stays until its job has ended. A sweep takes its runs along. Files stay for slurmtune gc."""
        key = Key(namespace, name, kind.__name__)
        try:
            while found := self.get(kind, namespace, name):
                with suppress(ConflictError):
                    self.write(found, self.marked_deleted(found))
                    break
        except DamagedError:
            self.records.clear(_record_name(key))
            self.damaged.pop(key, None)
            self.may_recover.discard(key)
        self.edits += 1
        if kind is FineTuneSweep:
            self.delete_ownerless(self.all(FineTuneRun, namespace))

    def delete_ownerless(self, documents: list[Json]) -> None:
        for found in documents:
            metadata = found["metadata"]
            for owner in [] if metadata.get("deletionTimestamp") else metadata.get("ownerReferences", []):
                with suppress(DamagedError):
                    sweep = self.get(FineTuneSweep, metadata["namespace"], owner["name"])
                    if not sweep or sweep["metadata"]["uid"] != owner["uid"]:
                        self.delete(KINDS[found["kind"]], metadata["namespace"], metadata["name"])

    def write(self, before: Json | None, after: Json) -> Json:
        """Raises ConflictError unless `before` is still what is stored. Returns `after`, with its version."""
        key, version = key_of(after), before["metadata"]["resourceVersion"] if before else ""
        record, metadata = self.records.read(name := _record_name(key)), after["metadata"]
        if (record.version if record else "") != version:
            raise ConflictError
        if metadata.get("deletionTimestamp") and not metadata.get("finalizers"):
            self.records.delete(name, version)
            with suppress(StoreError, ConflictError):
                self.records.clear(f"events/{metadata['uid']}")
            return after
        version = self.records.write(name, (record.content if record else {}) | {"object": _bare(after)}, version)
        return after | {"metadata": metadata | {"resourceVersion": version}}

    def created(self, document: Json, *, dry_run: bool = False) -> Json:
        """With what Kubernetes adds to a new object."""
        subject = read_stored(KINDS[document["kind"]], document)
        if not isinstance(subject, FineTuneSweep):
            site = Site.of(subject, self.profile)  # type: ignore[arg-type]
            assert isinstance(site, Site)
            self._claim(site, dry_run)
        own = {"uid": self.new_uid(), "generation": 1, "creationTimestamp": self._timestamp()}
        return document | {"metadata": document["metadata"] | own, "status": {"observedGeneration": -1}}

    def new_uid(self) -> str:
        return str(uuid.uuid4())

    def marked_deleted(self, document: Json) -> Json:
        return document | {"metadata": {"deletionTimestamp": self._timestamp()} | document["metadata"]}

    def add_event(self, subject: Resource, event: Event) -> None:
        entry = {"time": self._timestamp()} | event._asdict()
        with suppress(StoreError):  # status says the same
            self.records.update(
                f"events/{subject.metadata.uid}",
                lambda before: {"events": [*(before or {}).get("events", []), entry][-_KEPT_EVENTS:]},
            )

    def events(self, subject: Resource) -> list[Json]:
        """The newest last, each with time, type, reason and message."""
        with suppress(DamagedError):
            if record := self.records.read(f"events/{subject.metadata.uid}"):
                return list(record.content.get("events", []))
        return []

    def put_secret(self, namespace: str, name: str, key: str, value: bytes | None) -> None:
        """None removes the key."""
        if not _is_possible(Key(namespace, name)):
            raise InvalidObjectError(f"{namespace}/{name} is not a valid name for a Secret")

        def change(before: Json | None) -> Json | None:
            data = _merged((before or {}).get("data", {}), {key: None if value is None else b64encode(value).decode()})
            return {"data": data} if data else None

        try:
            self.records.update(record := f"secrets/{namespace}/{name}", change)
        except DamagedError:
            self.records.clear(record)
            self.records.update(record, change)
        self.edits += 1

    def secret(self, namespace: str, name: str, key: str) -> bytes | None:
        with suppress(DamagedError, LookupError, TypeError, ValueError):  # it can be put there again
            if _is_possible(Key(namespace, name)) and (record := self.records.read(f"secrets/{namespace}/{name}")):
                return b64decode(record.content["data"][key])
        return None

    def _edit(self, key: Key, change: Change) -> None:
        while found := self.get(KINDS[key.kind], key.namespace, key.name):
            with suppress(ConflictError):
                if (edited := self._edited(found, change(found))) != _bare(found):
                    self.write(found, edited)
                self.edits += 1
                return
        raise InvalidObjectError(f"there is no {key}")

    def _edited(self, stored: Json, wanted: Json) -> Json:
        """A user changes only the spec, labels and annotations. An unreadable spec can still be suspended."""
        after = with_spec(stored, wanted.get("spec", {}))
        after["metadata"] |= {part: wanted["metadata"].get(part, {}) for part in ("labels", "annotations")}
        after["metadata"] = {part: value for part, value in after["metadata"].items() if value != {}}
        kind = KINDS[stored["kind"]]
        self._check({**after, "status": {}}, only_metadata=bool(read_stored(kind, stored).unreadable))
        return _bare(after)

    def _check(self, document: Json, *, only_metadata: bool = False) -> None:
        try:
            if only_metadata:
                Metadata.model_validate(document["metadata"])
            else:
                KINDS[document["kind"]].model_validate(document, extra="forbid")
        except ValidationError as error:
            name = document["metadata"].get("name", "")
            raise InvalidObjectError(f"the {document['kind']} {name}: {describe_error(error.errors()[0])}") from None
        check_namespace(key_of(document).namespace)

    def _claim(self, site: Site, dry_run: bool) -> None:
        try:
            if not dry_run:
                self.records.create()
            claim_folder(site, dry_run=dry_run)
        except (InvalidObjectError, StoreError):
            raise
        except OSError as error:
            raise StoreError(f"cannot create {site.directory}: {error.strerror}") from error

    def _timestamp(self) -> str:
        return f"{self.clock():%FT%TZ}"


def key_of(document: Json) -> Key:
    return Key(document["metadata"]["namespace"], document["metadata"]["name"], document["kind"])


def with_spec(document: Json, spec: Json) -> Json:
    generation = document["metadata"]["generation"] + (spec != document["spec"])
    return document | {"spec": spec, "metadata": document["metadata"] | {"generation": generation}}


def check_namespace(name: str) -> None:
    if not _NAMESPACE.fullmatch(name):
        raise InvalidObjectError(f"a namespace has at most 63 lower-case letters, digits and -, unlike {name}")


def _is_possible(key: Key) -> bool:
    return bool(_NAMESPACE.fullmatch(key.namespace) and _NAME.fullmatch(key.name))


def _record_name(key: Key) -> str:
    return f"{KINDS[key.kind].plural()}/{key.namespace}/{key.name}"


def _document(key: Key, version: str, content: Json) -> Json:
    """What `read_stored` relies on the API server for."""
    with suppress(LookupError, TypeError, ValidationError):
        found: Json = content["object"]
        metadata = Metadata.model_validate(found["metadata"])
        is_whole = isinstance(found["spec"], dict) and isinstance(found["status"], dict) and metadata.generation
        if is_whole and key_of(found) == key and _NAME.fullmatch(metadata.uid):
            return found | {"metadata": found["metadata"] | {"resourceVersion": version}}
    raise DamagedError(f"the record {_record_name(key)} holds no such object", version)


def _bare(document: Json) -> Json:
    """The version is the file's name."""
    return document | {"metadata": _merged(document["metadata"], {"resourceVersion": None})}


def _merged(target: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = _merged(merged.get(name), value)
    return merged


def _removals(before: Json, after: Json) -> Json:
    both = [name for name in before if isinstance(before[name], dict) and isinstance(after.get(name), dict)]
    return dict.fromkeys(before.keys() - after.keys()) | {name: _removals(before[name], after[name]) for name in both}
