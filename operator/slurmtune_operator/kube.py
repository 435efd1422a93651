"""Reads and writes through the API server."""

import base64
import os
from collections.abc import Awaitable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes.aio import client, config
from kubernetes.aio.client.exceptions import ApiException

from slurmtune_api.base import API_VERSION, GROUP, VERSION
from slurmtune_api.profile import ProfileStatus, SlurmProfile
from slurmtune_api.run import FineTuneRun
from slurmtune_api.status import RunStatus
from slurmtune_operator.ports import ConflictError, Event, RunKey, Secret
from slurmtune_operator.slurm.protocol import NotYetError

RUNS, PROFILES = "finetuneruns", "slurmprofiles"
_OPTIONS: dict[str, Any] = {"_request_timeout": 20.0}
_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


async def connect() -> tuple[client.ApiClient, str]:
    """A client, and the namespace that the operator is at home in."""
    try:
        await config.load_kube_config()
        namespace = config.list_kube_config_contexts()[1]["context"].get("namespace", "default")
        os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # or kopf would watch the Pod's own cluster instead
    except config.ConfigException:
        config.load_incluster_config()
        namespace = _ACCOUNT_NAMESPACE.read_text().strip()
    return client.ApiClient(), namespace


class KubernetesApi:
    def __init__(self, api: client.ApiClient) -> None:
        self._objects, self._core = client.CustomObjectsApi(api), client.CoreV1Api(api)

    async def run(self, key: RunKey) -> FineTuneRun | None:
        request = self._objects.get_namespaced_custom_object(GROUP, VERSION, key.namespace, RUNS, key.name, **_OPTIONS)
        found = await _read(request)
        return FineTuneRun.model_validate(found) if found else None

    async def runs(self, namespace: str) -> list[FineTuneRun]:
        found = await _read(self._objects.list_namespaced_custom_object(GROUP, VERSION, namespace, RUNS, **_OPTIONS))
        return list(map(FineTuneRun.model_validate, found["items"]))

    async def profile(self, name: str) -> SlurmProfile | None:
        found = await _read(self._objects.get_cluster_custom_object(GROUP, VERSION, PROFILES, name, **_OPTIONS))
        return SlurmProfile.model_validate(found) if found else None

    async def secret(self, namespace: str, name: str, key: str) -> Secret:
        try:
            found = await _read(self._core.read_namespaced_secret(name, namespace, **_OPTIONS))
        except PermissionError as error:
            raise NotYetError("SecretForbidden", f"The operator may not read the Secret {namespace}/{name}.") from error
        if not (found and key in (found.data or {})):
            what = f"has no key {key}" if found else "does not exist"
            raise NotYetError("SecretNotFound", f"The Secret {namespace}/{name} {what}. Work goes on once it does.")
        return Secret(base64.b64decode(found.data[key]), found.metadata.uid)

    async def write_status(self, run: FineTuneRun, status: RunStatus) -> FineTuneRun:
        where = (GROUP, VERSION, run.metadata.namespace, RUNS, run.metadata.name)
        body = _identity(run) | {"status": status.wire()}
        request = self._objects.replace_namespaced_custom_object_status(*where, body, **_OPTIONS)
        return FineTuneRun.model_validate(await _write(request))

    async def write_finalizers(self, run: FineTuneRun, finalizers: list[str]) -> FineTuneRun:
        where = (GROUP, VERSION, run.metadata.namespace, RUNS, run.metadata.name)
        body = {"metadata": {"resourceVersion": run.metadata.resource_version, "finalizers": finalizers}}
        request = self._objects.patch_namespaced_custom_object(
            *where, body, _content_type="application/merge-patch+json", **_OPTIONS
        )
        return FineTuneRun.model_validate(await _write(request))

    async def write_profile_status(self, profile: SlurmProfile, status: ProfileStatus) -> None:
        where = (GROUP, VERSION, PROFILES, profile.metadata.name)
        body = _identity(profile) | {"status": status.wire()}
        await _write(self._objects.replace_cluster_custom_object_status(*where, body, **_OPTIONS))

    async def announce(self, run: FineTuneRun, event: Event) -> None:
        """Not through kopf, which posts events only from inside a handler."""
        metadata, now = run.metadata, datetime.now(UTC)
        body = client.CoreV1Event(
            metadata=client.V1ObjectMeta(generate_name=f"{metadata.name[:200].rstrip('.-')}-"),
            involved_object=client.V1ObjectReference(
                api_version=API_VERSION,
                kind=run.kind,
                name=metadata.name,
                namespace=metadata.namespace,
                uid=metadata.uid,
            ),
            source=client.V1EventSource(component="slurmtune"),
            first_timestamp=now,
            last_timestamp=now,
            **event._asdict(),
        )
        with suppress(OSError):  # status has the same news, and a namespace that is being deleted takes no events
            await _read(self._core.create_namespaced_event(metadata.namespace, body, **_OPTIONS))


def _identity(subject: FineTuneRun | SlurmProfile) -> dict[str, Any]:
    metadata = {"name": subject.metadata.name, "resourceVersion": subject.metadata.resource_version}
    return {"apiVersion": API_VERSION, "kind": subject.kind, "metadata": metadata}


async def _read(request: Awaitable[Any]) -> Any:
    try:
        return await request
    except ApiException as error:
        # A server that is starting answers 404 for routes that it has yet to load; then the body names no object.
        if error.status == 404 and '"name"' in (error.body or ""):
            return None
        if error.status == 409:
            raise ConflictError from error
        kind = PermissionError if error.status == 403 else ConnectionError
        raise kind(f"Kubernetes answered {error.status}: {(error.body or '')[:500]}") from error
    except aiohttp.ClientError as error:
        raise ConnectionError(f"Kubernetes does not answer: {error}") from error


async def _write(request: Awaitable[Any]) -> Any:
    if (stored := await _read(request)) is None:
        raise ConflictError
    return stored
