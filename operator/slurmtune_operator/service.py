"""Puts the operator together: watches feed the queue at all times, and the leader works it off and polls Slurm."""

import asyncio
import logging
from datetime import UTC, datetime

import aiohttp
import kopf
from kubernetes.aio import client, config
from kubernetes.aio.client.exceptions import ApiException

from slurmtune_api.base import GROUP, VERSION
from slurmtune_operator import kube, watches
from slurmtune_operator.clusters import SlurmClusters
from slurmtune_operator.leader import Lease
from slurmtune_operator.ports import RunKey
from slurmtune_operator.profiles import check_profile
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.slurm.rest import new_session
from slurmtune_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)
_WORKERS = 16


def now() -> datetime:
    return datetime.now(UTC)


async def serve(poll_seconds: float, lease_seconds: int, liveness: str | None) -> None:
    try:
        api, namespace = await kube.connect()
    except config.ConfigException as error:
        raise SystemExit("Found no Kubernetes to talk to. Set KUBECONFIG, or run in a Pod.") from error

    async with api, new_session() as session:
        await _wait_for_definitions(api)
        kubernetes, queue = kube.KubernetesApi(api), WorkQueue[RunKey | str]()
        clusters = SlurmClusters(session, kubernetes, queue.add, now)
        reconciler = Reconciler(kubernetes, clusters, now)

        async def handle(key: RunKey | str) -> float | None:
            if isinstance(key, RunKey):
                return await reconciler.reconcile(key)
            return await check_profile(key, kubernetes, clusters, now())

        async def work() -> None:
            async with asyncio.TaskGroup() as group:
                group.create_task(queue.serve(handle, _WORKERS))
                group.create_task(clusters.poll(poll_seconds))

        stop = asyncio.Event()
        await kopf.operator(
            registry=watches.registry(queue.add, lambda: Lease(api, namespace, lease_seconds).lead(work), stop),
            settings=watches.settings(),
            standalone=True,
            clusterwide=True,
            liveness_endpoint=liveness,
            stop_flag=stop,
        )


async def _wait_for_definitions(api: client.ApiClient) -> None:
    objects = client.CustomObjectsApi(api)
    while True:
        try:
            for plural in (kube.RUNS, kube.PROFILES):
                await objects.list_cluster_custom_object(GROUP, VERSION, plural, limit=1, _request_timeout=20.0)
            return
        except ApiException as error:
            advice = "Install them: kubectl apply --server-side -f crds/" if error.status == 404 else error.reason
            log.warning("Cannot list runs and profiles (HTTP %s). %s", error.status, advice)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("Kubernetes does not answer: %r", error)
        await asyncio.sleep(3)
