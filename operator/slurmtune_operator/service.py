"""Puts the operator together: watches feed the queue at all times, and the leader works it off and polls Slurm."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime

import kopf
import prometheus_client
from kubernetes.aio import config

from slurmtune_api.base import Json
from slurmtune_api.kinds import KINDS, read_stored
from slurmtune_api.profile import SlurmProfile
from slurmtune_api.sweep import FineTuneSweep
from slurmtune_operator import kube, watches
from slurmtune_operator.clusters import SlurmClusters
from slurmtune_operator.endpoint.network import ClusterNetwork
from slurmtune_operator.event_router import EventRouter, key_of
from slurmtune_operator.leader import Lease
from slurmtune_operator.metrics.counters import Counters
from slurmtune_operator.metrics.gauges import Gauges
from slurmtune_operator.ports import Key
from slurmtune_operator.profiles import check_profile
from slurmtune_operator.reconciler import Reconciler
from slurmtune_operator.sweep.reconciler import reconcile_sweep
from slurmtune_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)
_WORKERS_PER_PROFILE = 16


def now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Options:
    poll_seconds: float
    lease_seconds: int
    namespaces: list[str]
    """Empty means all namespaces."""
    liveness: str | None
    metrics: tuple[str, int] | None


class _Operator:
    def __init__(self, kubernetes: kube.KubernetesApi, options: Options) -> None:
        self._kubernetes, self._options, self._router = kubernetes, options, EventRouter()
        self._queue = WorkQueue(self._router.profile_of)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._counters, self._gauges = Counters(prometheus_client.REGISTRY), Gauges(self._queue.depth)
        prometheus_client.REGISTRY.register(self._gauges)
        self.clusters = SlurmClusters(kubernetes, self._queue.add, now, self._counters.measured)

    def on_event(self, kind: str, found: Json, is_gone: bool) -> None:
        key = key_of(kind, found)
        if kind == SlurmProfile.__name__:
            self._kubernetes.watched_profiles.pop(key.name, None)
            if not is_gone:
                self._kubernetes.watched_profiles[key.name] = read_stored(SlurmProfile, found)
        self._gauges.on_event(key, None if is_gone else found.get("status", {}))
        self._router.route(key, found, is_gone, self._queue.add)

    async def lead(self) -> None:
        kubernetes, clusters, counters = self._kubernetes, self.clusters, self._counters
        reconciler = Reconciler(kubernetes, clusters, ClusterNetwork(kubernetes), now, self._queue.add, counters.stored)

        async def handle(key: Key) -> float | None:
            with counters.reconciling():
                if key.kind == SlurmProfile.__name__:
                    return await check_profile(key.name, kubernetes, clusters, now())
                if key.kind == FineTuneSweep.__name__:
                    return await reconcile_sweep(key, kubernetes, now())
                return await reconciler.reconcile(key)

        self._gauges.is_leader = True
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._queue.serve(handle, _WORKERS_PER_PROFILE))
                group.create_task(clusters.poll(self._options.poll_seconds))
        finally:
            self._gauges.is_leader = False


async def serve(options: Options) -> None:
    try:
        api, namespace = await kube.connect()
    except config.ConfigException as error:
        raise SystemExit("Found no Kubernetes to talk to. Set KUBECONFIG, or run in a Pod.") from error
    operator = _Operator(kubernetes := kube.KubernetesApi(api), options)
    if options.metrics:
        prometheus_client.start_http_server(options.metrics[1], options.metrics[0])
    async with api, aclosing(operator.clusters):
        await _wait_for_definitions(kubernetes, options.namespaces)
        stop, lease = asyncio.Event(), Lease(api, namespace, options.lease_seconds)
        await kopf.operator(
            registry=watches.registry(operator.on_event, lambda: lease.lead(operator.lead), stop),
            settings=watches.settings(),
            # Without one, kopf looks up the user's name, and the Pod's user has no passwd entry.
            identity=lease.identity,  # type: ignore[arg-type]
            standalone=True,
            clusterwide=not options.namespaces,
            namespaces=options.namespaces,
            liveness_endpoint=options.liveness,
            stop_flag=stop,
        )


async def _wait_for_definitions(kubernetes: kube.KubernetesApi, namespaces: list[str]) -> None:
    """The probes fail meanwhile, so a rollout that lacks a CRD or an RBAC rule leaves the earlier Pods running."""
    paths = [kube.path_of(kind, namespace) for kind in KINDS.values() for namespace in namespaces or [""]]
    while paths:
        try:
            await kubernetes.request("GET", paths[-1], query={"limit": 1})
            paths.pop()
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            advice = "Install the CRDs: kubectl apply --server-side -f crds/" if is_missing else repr(error)
            log.warning("Cannot list %s. %s", paths[-1], advice)
            await asyncio.sleep(3)
