"""Where a run's jobs go, and within which limits: its profile, as it applies to the run's namespace.

The limits on all of a tenant's runs together are in `admission`.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath

from slurmtune_api.base import digest
from slurmtune_api.endpoint import EndpointSpec
from slurmtune_api.kinds import Workload
from slurmtune_api.placement import Scheduling
from slurmtune_api.profile import Connection, ProfileSpec, SlurmProfile
from slurmtune_api.run import RunSpec
from slurmtune_api.runtime import Managed, Runtime
from slurmtune_api.status import Note
from slurmtune_api.tenancy import Access, Limits, Tenant
from slurmtune_operator.run.workloads import behavior_of
from slurmtune_operator.slurm.protocol import RejectedError


@dataclass(frozen=True)
class Site:
    profile: ProfileSpec
    tenant: Tenant
    folder: str

    @classmethod
    def of(cls, run: Workload, profile: SlurmProfile | None) -> "Site | Note":
        folder = behavior_of(run).folder_prefix + run.metadata.name
        return cls.named(run.metadata.namespace, folder, run.spec.profile, profile)

    @classmethod
    def named(cls, namespace: str, folder: str, name: str, profile: SlurmProfile | None) -> "Site | Note":
        if not profile:
            message = f"There is no SlurmProfile {name}. Work starts once there is, or set spec.profile."
            return Note(reason="ProfileNotFound", message=message)
        if not (tenant := profile.spec.tenant(namespace)):
            message = f"The SlurmProfile {name} does not list the namespace {namespace}. Ask its admin to add it."
            return Note(reason="NamespaceNotAllowed", message=message)
        return cls(profile.spec, tenant, folder)

    @property
    def connection(self) -> Connection:
        return self.profile.connection(self.tenant.user)

    @property
    def key(self) -> str:
        return digest([self.connection.url, self.tenant.user, self.directory])

    @property
    def namespace_folder(self) -> str:
        return self._path(self.profile.storage.root, self.tenant.namespace)

    @property
    def directory(self) -> str:
        return f"{self.namespace_folder}/{self.folder}"

    @property
    def scratch(self) -> str:
        storage = self.profile.storage
        return self._path(storage.scratch or storage.root, self.tenant.namespace, self.folder)

    @property
    def cache(self) -> str:
        storage = self.profile.storage
        # One per user even under a shared root, since users cannot write to each other's files.
        return self._path(storage.cache) if storage.cache else self._path(storage.root, f".cache-{self.tenant.user}")

    @property
    def node_local(self) -> str | None:
        return self.profile.storage.node_local and self._path(self.profile.storage.node_local)

    @property
    def runtime(self) -> Runtime:
        given = self.profile.runtime
        managed = None if given.python or given.image else given.managed or Managed()
        mounts, vllm = list(map(self._path, given.mounts)), given.vllm_python and self._path(given.vllm_python)
        return given.model_copy(update={"managed": managed, "mounts": mounts, "vllm_python": vllm})

    @property
    def python(self) -> str:
        """The Python that starts a job's launcher."""
        return self._path(self.profile.runtime.python or self.profile.runtime.node_python or "python3")

    @property
    def source_files(self) -> list[str]:
        return list(map(self._path, self.profile.source_files))

    @property
    def access(self) -> Access | None:
        return self.tenant.access or self.profile.access

    def _path(self, template: str, *parts: str) -> str:
        return str(PurePosixPath(template.replace("{user}", self.tenant.user), *parts))


def check_limits(spec: RunSpec | EndpointSpec, limits: Limits) -> None:
    if limits.max_gpus is not None and spec.resources.gpus > limits.max_gpus:
        message = f"The namespace may use {limits.max_gpus} GPUs. Lower resources.gpus, or ask the profile's admin."
        raise RejectedError("OverTenantLimit", message)
    if limits.qos and spec.scheduling.qos not in (None, *limits.qos):
        message = f"The namespace may use the QoS {', '.join(limits.qos)}. Change scheduling.qos."
        raise RejectedError("OverTenantLimit", message)


def with_capped_budget(run: Workload, tenant: Tenant | None) -> Workload:
    """A copy whose `budget.limit` takes in the tenant's maxRunGpuHours."""
    budget = run.spec.budget.model_copy()
    budget.cap(tenant.limits.max_run_gpu_hours if tenant else None)
    return run.model_copy(update={"spec": run.spec.model_copy(update={"budget": budget})})


def with_allowed_qos(limits: Limits, scheduling: Scheduling) -> Scheduling:
    """Also where no QoS is named, since the Slurm user's default could be any."""
    if limits.qos and scheduling.qos not in limits.qos:
        return scheduling.model_copy(update={"qos": limits.qos[0]})
    return scheduling
