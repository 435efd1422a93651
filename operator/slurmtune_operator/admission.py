"""Enforces a tenant's maxJobs and maxGpus. Runs that do not fit queue, and are admitted oldest first."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.run import FineTuneRun
from slurmtune_api.tenancy import Limits
from slurmtune_operator.ports import Key, Kubernetes
from slurmtune_operator.run.observe import live_job
from slurmtune_operator.slurm.protocol import NotYetError


class _Request(NamedTuple):
    since: datetime
    key: Key
    gpus: int


@dataclass
class _Queue:
    """The queue of one namespace on one profile."""

    limits: Limits = field(default_factory=Limits)
    holding: dict[Key, int] = field(default_factory=dict)
    waiting: dict[Key, _Request] = field(default_factory=dict)

    def admissible(self) -> list[Key]:
        """No run overtakes an older one, except that a job without GPUs need not wait for GPUs."""
        jobs, gpus, found = len(self.holding), sum(self.holding.values()), []
        for request in sorted(self.waiting.values()):
            gpus += request.gpus
            if self.limits.max_jobs is not None and jobs >= self.limits.max_jobs:
                break
            if not request.gpus or self.limits.max_gpus is None or gpus <= self.limits.max_gpus:
                jobs += 1
                found.append(request.key)
        return found


class Admission:
    """For one term as leader, in which only this process submits jobs. So each namespace is listed only once."""

    def __init__(self, kubernetes: Kubernetes, wake: Callable[[Key], None]) -> None:
        self._kubernetes, self._wake = kubernetes, wake
        self._queues: dict[str, dict[str, _Queue]] = defaultdict(lambda: defaultdict(_Queue))
        self._listed: set[str] = set()
        self._seen: set[Key] = set()

    async def claim(self, run: Workload, limits: Limits, gpus: int) -> None:
        """Raises NotYetError if the run has to wait. It is then woken when its turn comes."""
        if limits.max_gpus is None and limits.max_jobs is None:
            return
        key = Key.of(run)
        if key.namespace not in self._listed:
            others: list[Workload] = [*await self._kubernetes.all(FineTuneRun, key.namespace)]
            for other in [*others, *await self._kubernetes.all(FineTuneEndpoint, key.namespace)]:
                if Key.of(other) not in self._seen:
                    self.observe(Key.of(other), other)
            self._listed.add(key.namespace)
        queue = self._queues[key.namespace][run.spec.profile]
        queue.limits = limits
        queue.holding.pop(key, None)
        queue.waiting[key] = _Request(run.metadata.creation_timestamp or datetime.min.replace(tzinfo=UTC), key, gpus)
        admitted = queue.admissible()
        for other_key in set(admitted) - {key}:  # this run's last job may have made room for them
            self._wake(other_key)
        if key not in admitted:
            caps = [f"{cap} {what}" for what, cap in [("jobs", limits.max_jobs), ("GPUs", limits.max_gpus)] if cap]
            message = f"The namespace may have {' and '.join(caps)} in Slurm at once. This job waits its turn."
            raise NotYetError("TenantLimit", message)
        queue.holding[key] = queue.waiting.pop(key).gpus

    def observe(self, key: Key, run: Workload | None) -> None:
        """Called after each reconcile, with the run as it is stored."""
        job = live_job(run.status) if run else None
        (self._seen.add if run else self._seen.discard)(key)
        waits = run and run.status.reason == "TenantLimit"
        queues = self._queues[key.namespace]
        if run and job and job.open:
            queues[job.open.profile or run.spec.profile].holding[key] = job.gpus
        for profile, queue in queues.items():
            holds = run and job and job.open and profile == (job.open.profile or run.spec.profile)
            freed = not holds and queue.holding.pop(key, None) is not None
            left = not (run and waits and profile == run.spec.profile) and queue.waiting.pop(key, None) is not None
            for other in queue.admissible() if freed or left else []:
                self._wake(other)
