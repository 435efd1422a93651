"""Reads and writes through the API server, as plain JSON: the client's own models cost more than the requests."""

import base64
import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import aiohttp
from kubernetes.aio import client, config

from slurmtune_api.base import API_VERSION, Json, Model
from slurmtune_api.kinds import Stored, read_stored
from slurmtune_api.meta import Resource
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.sweep import SWEEP_LABEL
from slurmtune_operator.ports import BusyError, ConflictError, Event, InvalidObjectError, Secret
from slurmtune_operator.slurm.protocol import NotYetError

_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PAGE = 200
_ERRORS = {400: InvalidObjectError, 403: PermissionError, 404: FileNotFoundError, 422: InvalidObjectError}


async def connect() -> tuple[client.ApiClient, str]:
    """A client, and the namespace that the operator runs in."""
    if os.getenv("KUBECONFIG") or Path(os.getenv("HOME", "/"), ".kube/config").exists():
        await config.load_kube_config()
        namespace = config.list_kube_config_contexts()[1]["context"].get("namespace", "default")
        os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or kopf would watch the Pod's own cluster instead
    else:
        config.load_incluster_config()
        namespace = _ACCOUNT_NAMESPACE.read_text().strip()
    settings = client.Configuration.get_default_copy()
    # With it, aiohttp looks for a proxy and a .netrc, in threads, for every request.
    settings.client_session_kwargs = {"trust_env": bool(getproxies())}
    return client.ApiClient(settings), namespace


def path_of(kind: type[Resource], namespace: str | None, name: str | None = None) -> str:
    place = f"/namespaces/{namespace}" if namespace and kind is not SlurmProfile else ""
    return f"/apis/{API_VERSION}{place}/{kind.plural()}{f'/{name}' if name else ''}"


def _own_path(subject: Resource) -> str:
    return path_of(type(subject), subject.metadata.namespace, subject.metadata.name)


class KubernetesApi:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api
        self.watched_profiles: dict[str, SlurmProfile] = {}

    async def get(self, kind: type[Stored], namespace: str, name: str) -> Stored | None:
        found = await self.request("GET", path_of(kind, namespace, name))
        return read_stored(kind, found) if found else None

    async def all(self, kind: type[Stored], namespace: str, sweep: str | None = None) -> list[Stored]:
        query = {"limit": _PAGE} | ({"labelSelector": f"{SWEEP_LABEL}={sweep}"} if sweep else {})
        found: list[Stored] = []
        while page := await self.request("GET", path_of(kind, namespace), query=query):
            found += [read_stored(kind, item) for item in page["items"]]
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        return found

    async def profile(self, name: str) -> SlurmProfile | None:
        return self.watched_profiles.get(name) or await self.get(SlurmProfile, "", name)

    async def secret(self, namespace: str, name: str, key: str) -> Secret:
        try:
            found = await self.request("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")
        except PermissionError as error:
            raise NotYetError("SecretForbidden", f"The operator may not read the Secret {namespace}/{name}.") from error
        if not (found and key in found.get("data", {})):
            what = f"has no key {key}" if found else "does not exist"
            raise NotYetError("SecretNotFound", f"The Secret {namespace}/{name} {what}. Work goes on once it does.")
        return Secret(base64.b64decode(found["data"][key]), found["metadata"]["uid"])

    async def write_status(self, subject: Stored, status: Model) -> Stored:
        metadata = {"name": subject.metadata.name, "resourceVersion": subject.metadata.resource_version}
        body = {"apiVersion": API_VERSION, "kind": subject.kind, "metadata": metadata, "status": status.wire()}
        return read_stored(type(subject), await self._write("PUT", f"{_own_path(subject)}/status", body))

    async def write_finalizers(self, subject: Stored, finalizers: list[str]) -> Stored:
        return read_stored(type(subject), await self._patch(subject, {"/metadata/finalizers": finalizers}))

    async def write_run(self, run: FineTuneRun, *, dry_run: bool = False) -> None:
        metadata, spec, query = run.metadata, run.spec.choices(), {"dryRun": "All"} if dry_run else None
        owners = [owner.wire() | {"apiVersion": API_VERSION, "controller": True} for owner in metadata.owner_references]
        own = {"labels": metadata.labels, "annotations": metadata.annotations, "ownerReferences": owners}
        if run.unreadable:  # the rest of its spec is a placeholder
            await self._patch(run, {"/spec/suspend": run.spec.suspend, "/spec/budget": run.spec.budget.wire()}, query)
        elif metadata.resource_version:
            await self._patch(run, {"/spec": spec} | {f"/metadata/{name}": part for name, part in own.items()}, query)
        else:
            body = {"apiVersion": API_VERSION, "kind": run.kind, "metadata": own | {"name": metadata.name}}
            await self._write("POST", path_of(FineTuneRun, metadata.namespace), body | {"spec": spec}, query)

    async def delete_run(self, run: FineTuneRun) -> None:
        options = {"preconditions": {"resourceVersion": run.metadata.resource_version}}
        await self.request("DELETE", _own_path(run), options)

    async def emit_event(self, subject: Resource, event: Event) -> None:
        """Not through kopf, which posts events only from inside a handler."""
        metadata, now = subject.metadata, f"{datetime.now(UTC):%FT%TZ}"
        about = {"name": metadata.name, "namespace": metadata.namespace, "uid": metadata.uid}
        body = {
            "metadata": {"generateName": f"{metadata.name[:200].rstrip('.-')}-"},
            "involvedObject": about | {"apiVersion": API_VERSION, "kind": subject.kind},
            "source": {"component": "slurmtune"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with suppress(OSError):  # status says the same, and a namespace that is being deleted takes no events
            await self.request("POST", f"/api/v1/namespaces/{metadata.namespace}/events", body | event._asdict())

    async def _patch(self, subject: Resource, values: Json, query: Json | None = None) -> Json:
        values = {"/metadata/resourceVersion": subject.metadata.resource_version} | values
        steps = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        return await self._write("PATCH", _own_path(subject), steps, query)

    async def _write(self, method: str, path: str, body: Any, query: Json | None = None) -> Json:
        if (stored := await self.request(method, path, body, query)) is None:
            raise ConflictError
        return stored

    async def request(self, method: str, path: str, body: Any = None, query: Json | None = None) -> Json | None:
        """None if there is no such object."""
        kind = "application/json-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind, "Accept": "application/json"}
        try:
            call = await self._api.param_serialize(
                method, path, query_params=query, header_params=headers, auth_settings=["BearerToken"]
            )
            response = await self._api.call_api(*call[:3], body, _request_timeout=20.0)
            text = await response.read()
        except aiohttp.ClientError as error:
            raise ConnectionError(f"Kubernetes does not answer: {error}") from error
        if response.status < 300:
            return dict(json.loads(text))
        # A server that is starting answers 404 for routes that it has yet to load; then the body names no object.
        if response.status == 404 and b'"name"' in text:
            return None
        if response.status == 409:
            raise ConflictError
        if response.status == 429:
            raise BusyError(float(response.headers.get("Retry-After", 1)))
        with suppress(ValueError, LookupError, TypeError):  # a proxy's answer is no Status object
            text = json.loads(text)["message"].encode()
        problem = _ERRORS.get(response.status, ConnectionError)
        raise problem(f"Kubernetes answered {response.status}: {text[:500].decode(errors='replace')}")
