"""Who may use a cluster, how much of it, and how their command line reaches its files."""

from typing import Annotated

from pydantic import Field

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.units import ClusterPath, KubernetesName, SlurmName

UserName = Annotated[str, Field(max_length=128), matching(r"\w[\w.@-]*", "must be a user name")]
_SSH_HOST = matching(r"[\w{][\w.@:/{}\[\]-]*", "must be a host as ssh takes it, such as login or {user}@login")


class PodAccess(Model):
    rules = (
        Rule("set selector or name", "has(self.selector) || has(self.name)", lambda self: self.selector or self.name),
    )

    namespace: KubernetesName
    """The Pod's namespace."""
    selector: Annotated[dict[str, str], Field(min_length=1, max_length=16)] | None = None
    """The labels of Pods that have the cluster's storage, such as login nodes. The first that is ready is used."""
    name: KubernetesName | None = None
    """One such Pod. Beside selector, it serves whoever may not list Pods."""
    container: KubernetesName | None = None
    """The container to enter. Default: the Pod's first."""
    root: ClusterPath | None = None
    """Where the container has the cluster's root folder, such as Soperator's /mnt/jail. With it, commands run there
    as the tenant's user, for which the container must be root. Without it, they run as the container's own user."""


class Access(Model):
    rules = (
        Rule(
            "set exactly one of ssh and pod",
            "has(self.ssh) != has(self.pod)",
            lambda self: (self.ssh is None) != (self.pod is None),
        ),
    )

    ssh: Annotated[str, Field(max_length=256), _SSH_HOST] | None = None
    """A host with the cluster's storage, reached with each person's own ssh settings. {user} is filled in."""
    pod: PodAccess | None = None
    """A Pod with the cluster's storage, reached by kubectl exec."""


class Limits(Model):
    max_gpus: int | None = Field(None, ge=0, le=65536)
    """The most GPUs that the namespace's jobs hold or queue for at once. Further runs wait, oldest first."""
    max_jobs: int | None = Field(None, ge=1, le=1_000_000)
    """The most jobs that the namespace has in Slurm at once. Further runs wait, oldest first."""
    max_run_gpu_hours: float | None = Field(None, gt=0)
    """The budget of a run that sets none, or a higher one."""
    qos: list[SlurmName] = Field([], max_length=32)
    """The only QoS that runs may name. The first stands in for a default that is not among them."""


class Tenant(Model):
    namespace: Annotated[KubernetesName, Field(max_length=63)]
    """Runs in this namespace may use the profile."""
    user: UserName
    """The Slurm user that their jobs run as. Whoever can create a run there has that user's access."""
    account: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    """The Slurm account to charge. Default: the user's."""
    access: Access | None = None
    """How this namespace's command line reaches files. Default: the profile's."""
    limits: Limits = Limits()
    """What the namespace may use."""
