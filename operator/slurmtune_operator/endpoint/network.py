"""An endpoint's Service and EndpointSlice, and the probe of its job."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

import aiohttp

from slurmtune_api.base import API_VERSION, GROUP, Json, digest
from slurmtune_api.endpoint import SERVICE_PORT, FineTuneEndpoint
from slurmtune_api.report import JOB_HEADER
from slurmtune_operator.kube import KubernetesApi
from slurmtune_operator.ports import Address
from slurmtune_operator.slurm.protocol import NotYetError

_ANSWER_SECONDS = 5


class ClusterNetwork:
    has_services = True

    def __init__(self, kubernetes: KubernetesApi) -> None:
        self._request = kubernetes.request

    async def find(self, host: str, port: int, job: str) -> Address | None:
        with suppress(OSError, UnicodeError, aiohttp.ClientError):
            async with asyncio.timeout(_ANSWER_SECONDS), aiohttp.ClientSession() as session:
                for *_, place in await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM):
                    url = f"http://{(address := Address(str(place[0]), port))}/health"
                    with suppress(aiohttp.ClientConnectorError):
                        async with session.get(url, allow_redirects=False) as reply:
                            return address if reply.headers.get(JOB_HEADER) == digest(job) else None
        return None

    async def route(self, endpoint: FineTuneEndpoint, address: Address | None) -> None:
        name, namespace = endpoint.metadata.name, endpoint.metadata.namespace
        owner = {"apiVersion": API_VERSION, "kind": endpoint.kind, "name": name, "uid": endpoint.metadata.uid}
        metadata = {"name": name, "ownerReferences": [owner | {"controller": True}]}
        services = f"/api/v1/namespaces/{namespace}/services"
        if not (service := await self._request("GET", f"{services}/{name}")):
            spec = {"ports": [{"name": "http", "port": SERVICE_PORT}]}
            await self._request("POST", services, {"metadata": metadata, "spec": spec})
        elif owner["uid"] not in [found["uid"] for found in service["metadata"].get("ownerReferences", [])]:
            raise NotYetError("ServiceTaken", f"Another Service is named {name}. Delete it, or rename the endpoint.")

        slices, own = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices", f"{name}.{GROUP}"
        stored, wanted = await self._request("GET", f"{slices}/{own}"), address and _slice(address)
        if stored and wanted and wanted.items() <= stored.items():
            return
        if stored:  # addressType is immutable
            await self._request("DELETE", f"{slices}/{own}")
        if wanted:
            labels = {"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": GROUP}
            await self._request("POST", slices, wanted | {"metadata": metadata | {"name": own, "labels": labels}})


def _slice(address: Address) -> Json:
    """Kubernetes routes nothing to loopback, as on a test cluster. As an FQDN the address is on record, and no more."""
    ip, host = ipaddress.ip_address(address.ip), "127.0.0.1" if address.ip == "::1" else address.ip
    return {
        "addressType": "FQDN" if ip.is_loopback else f"IPv{ip.version}",
        "endpoints": [{"addresses": [host], "conditions": {"ready": True}}],
        "ports": [{"name": "http", "port": address.port, "protocol": "TCP"}],
    }
