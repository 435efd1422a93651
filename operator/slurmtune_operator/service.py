"""Puts the operator together: watches feed the queue at all times, and the leader works it off and polls Slurm."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp
import kopf
import prometheus_client
from kubernetes.aio import client, config
from kubernetes.aio.client.exceptions import ApiException

from slurmtune_api.base import GROUP, VERSION
from slurmtune_operator import kube, watches
from slurmtune_operator.clusters import SlurmClusters
from slurmtune_operator.leader import Lease
from slurmtune_operator.metrics.counters import Counters
from slurmtune_operator.metrics.fleet import Fleet
from slurmtune_operator.ports import RunKey
from slurmtune_operator.profiles import check_profile
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)
_WORKERS = 16


def now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Options:
    poll_seconds: float
    lease_seconds: int
    namespaces: list[str]
    """None at all means every one."""
    liveness: str | None
    metrics: tuple[str, int] | None


async def serve(options: Options) -> None:
    try:
        api, namespace = await kube.connect()
    except config.ConfigException as error:
        raise SystemExit("Found no Kubernetes to talk to. Set KUBECONFIG, or run in a Pod.") from error
    kubernetes, queue = kube.KubernetesApi(api), WorkQueue[RunKey | str]()
    counters, fleet = _metrics(options.metrics, queue)
    clusters = SlurmClusters(kubernetes, queue.add, now, counters.measured)

    async def work() -> None:
        reconciler = Reconciler(kubernetes, clusters, now, queue.add, counters.stored)

        async def handle(key: RunKey | str) -> float | None:
            with counters.reconciling():
                if isinstance(key, RunKey):
                    return await reconciler.reconcile(key)
                return await check_profile(key, kubernetes, clusters, now())

        fleet.is_leader = True
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(queue.serve(handle, _WORKERS))
                group.create_task(clusters.poll(options.poll_seconds))
        finally:
            fleet.is_leader = False

    async with api, aclosing(clusters):
        await _wait_for_definitions(api, options.namespaces)
        stop, lease = asyncio.Event(), Lease(api, namespace, options.lease_seconds)
        await kopf.operator(
            registry=watches.registry(queue.add, fleet, lambda: lease.lead(work), stop),
            settings=watches.settings(),
            standalone=True,
            clusterwide=not options.namespaces,
            namespaces=options.namespaces,
            liveness_endpoint=options.liveness,
            stop_flag=stop,
        )


def _metrics(address: tuple[str, int] | None, queue: WorkQueue[RunKey | str]) -> tuple[Counters, Fleet]:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = prometheus_client.REGISTRY
    registry.register(fleet := Fleet(queue.depth))
    if address:
        prometheus_client.start_http_server(address[1], address[0])
    return Counters(registry), fleet


async def _wait_for_definitions(api: client.ApiClient, namespaces: list[str]) -> None:
    objects = client.CustomObjectsApi(api)
    quickly: dict[str, Any] = {"limit": 1, "_request_timeout": 20.0}
    while True:
        try:
            for plural in [kube.PROFILES] if namespaces else [kube.PROFILES, kube.RUNS]:
                await objects.list_cluster_custom_object(GROUP, VERSION, plural, **quickly)
            for namespace in namespaces:
                await objects.list_namespaced_custom_object(GROUP, VERSION, namespace, kube.RUNS, **quickly)
            return
        except ApiException as error:
            advice = "Install them: kubectl apply --server-side -f crds/" if error.status == 404 else error.reason
            log.warning("Cannot list runs and profiles (HTTP %s). %s", error.status, advice)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("Kubernetes does not answer: %r", error)
        await asyncio.sleep(3)
