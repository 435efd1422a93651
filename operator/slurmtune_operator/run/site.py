"""Where a run's jobs go: its profile, as it applies to the run's namespace."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from slurmtune_api.base import digest
from slurmtune_api.endpoint import FineTuneEndpoint
from slurmtune_api.kinds import Workload
from slurmtune_api.profile import Connection, ProfileSpec, SlurmProfile
from slurmtune_api.runtime import Managed, Runtime
from slurmtune_api.status import Note
from slurmtune_api.tenancy import Access, Tenant


@dataclass(frozen=True)
class Site:
    profile: ProfileSpec
    tenant: Tenant
    folder: str

    @classmethod
    def of(cls, run: Workload, profile: SlurmProfile | None) -> "Site | Note":
        # No run's name starts with a dot.
        folder = f".endpoints/{run.metadata.name}" if isinstance(run, FineTuneEndpoint) else run.metadata.name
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
        return Connection(slurm=self.profile.slurm, user=self.tenant.user)

    @property
    def key(self) -> str:
        return digest([self.profile.slurm.url, self.tenant.user, self.directory])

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
        """The one that starts a job."""
        return self._path(self.profile.runtime.python or self.profile.runtime.node_python or "python3")

    @property
    def source_files(self) -> list[str]:
        return list(map(self._path, self.profile.source_files))

    @property
    def access(self) -> Access | None:
        return self.tenant.access or self.profile.access

    def _path(self, template: str, *parts: str) -> str:
        return str(PurePosixPath(template.replace("{user}", self.tenant.user), *parts))
