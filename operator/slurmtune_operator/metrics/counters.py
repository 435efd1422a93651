"""Prometheus counters and histograms. The replica that stores a change counts it, so sums count nothing twice."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Histogram

from slurmtune_api.status import JobRecord, WorkloadStatus
from slurmtune_operator.ports import ConflictError
from slurmtune_operator.run.budget import is_interruption
from slurmtune_operator.run.failures import POLICIES
from slurmtune_operator.slurm.protocol import NotedError, OutageError, SlurmClient

_QUEUE_SECONDS = (10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 48 * 3600)
_CALL_SECONDS = (0.01, 0.05, 0.25, 1, 5, 30)
_OUTCOMES = {OutageError: "outage", NotedError: "refused", ConflictError: "conflict"}


class Counters:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"slurmtune_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"slurmtune_{name}", meaning, labels, buckets=buckets, registry=registry)

        self._hours = counter("gpu_hours", "GPU hours that Slurm allocated.", "namespace")
        self._cost = counter("cost", "Those hours at the profile's price.", "namespace")
        self._lost = counter("lost_gpu_hours", "Hours of interrupted jobs that left no saved step.", "namespace")
        self._interruptions = counter("interruptions", "Jobs that had to be repeated.", "namespace", "reason")
        self._queue = histogram("queue_wait_seconds", "From submission to start.", _QUEUE_SECONDS, "namespace", "stage")
        self._passes = histogram("reconcile_seconds", "Passes over a resource.", _CALL_SECONDS, "outcome")
        self._calls = histogram("slurm_call_seconds", "Calls of Slurm's API.", _CALL_SECONDS, "call", "outcome")

    def stored(self, namespace: str, before: WorkloadStatus, after: WorkloadStatus) -> None:
        if after is before:
            return
        # Prometheus sees no increase in a series' first value, so each starts at zero.
        for counter in (self._hours, self._cost, self._lost):
            counter.labels(namespace)
        for reason in filter(is_interruption, POLICIES):
            self._interruptions.labels(namespace, reason)
        earlier = {job.sequence: job for job in before.jobs}
        for job in after.jobs:
            self._queue.labels(namespace, job.stage)
            if was := earlier.get(job.sequence):
                self._count(namespace, was, job)

    def _count(self, namespace: str, was: JobRecord, job: JobRecord) -> None:
        hours = max(job.gpu_hours - was.gpu_hours, 0)
        self._hours.labels(namespace).inc(hours)
        self._cost.labels(namespace).inc(hours * ((was.open and was.open.price_per_hour) or 0))
        if was.lost_gpu_hours is None:
            self._lost.labels(namespace).inc(job.lost_gpu_hours or 0)
        if job.start_time and not was.start_time:
            self._queue.labels(namespace, job.stage).observe(max((job.start_time - job.submit_time).total_seconds(), 0))
        if was.open and not job.open and is_interruption(job.outcome):
            self._interruptions.labels(namespace, job.outcome).inc()

    def reconciling(self) -> Any:
        return _timed(self._passes)

    def measured(self, client: SlurmClient) -> SlurmClient:
        return cast(SlurmClient, _Measured(client, self._calls))


class _Measured:
    def __init__(self, client: SlurmClient, calls: Histogram) -> None:
        self._client, self._calls = client, calls

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        @wraps(method := getattr(self._client, name))
        async def call(*arguments: Any) -> Any:
            with _timed(self._calls, name):
                return await method(*arguments)

        return call


@contextmanager
def _timed(histogram: Histogram, *labels: str) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    except Exception as error:
        outcome = next((word for kind, word in _OUTCOMES.items() if isinstance(error, kind)), "error")
        histogram.labels(*labels, outcome).observe(time.monotonic() - began)
        raise
    histogram.labels(*labels, "ok").observe(time.monotonic() - began)
