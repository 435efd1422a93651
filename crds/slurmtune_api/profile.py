"""SlurmProfile: the admin's description of a cluster, and of who may use it."""

from typing import Annotated, Literal

from pydantic import Field, PrivateAttr

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.meta import Condition, Resource
from slurmtune_api.placement import EnvVar, JobResources, Scheduling, SecretKey
from slurmtune_api.runtime import Runtime
from slurmtune_api.tenancy import Access, Tenant
from slurmtune_api.units import ClusterPath, Duration, KubernetesName, Size

_URL = matching(r"https?://[^\s/@]+(/\S*)?", "must be a URL such as http://slurm:6820")


class SecretRef(Model):
    namespace: KubernetesName
    """The Secret's namespace."""
    name: KubernetesName
    """The Secret's name."""
    key: SecretKey
    """The key in that Secret."""


class Slurm(Model):
    rules = (
        Rule(
            "set exactly one of jwtKeySecretRef and tokenSecretRef",
            "has(self.jwtKeySecretRef) != has(self.tokenSecretRef)",
            lambda self: (self.jwt_key_secret_ref is None) != (self.token_secret_ref is None),
        ),
        Rule(
            "set url, unless backend is pyslurm",
            "has(self.url) != (has(self.backend) && self.backend == 'pyslurm')",
            lambda self: (self.url is None) == (self.backend == "pyslurm"),
        ),
    )

    backend: Literal["rest", "pyslurm"] = "rest"
    """rest talks to slurmrestd. pyslurm talks to the controller in the operator's own slurm.conf."""
    url: Annotated[str, Field(max_length=512), _URL] | None = None
    """The address of slurmrestd."""
    ca_bundle: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """The CA certificates for an https URL, as PEM or as PEM in base64. Default: the system's."""
    jwt_key_secret_ref: SecretRef | None = None
    """Slurm's HS256 key. The operator signs a short-lived token for each tenant's user; jobs never see the key."""
    token_secret_ref: SecretRef | None = None
    """A ready-made token, which serves one user. It is read again when it changes."""


class Storage(Model):
    root: ClusterPath
    """Where results and logs go. All nodes must share it. {user} is filled in, here and below."""
    scratch: ClusterPath | None = None
    """Where checkpoints go. All nodes must share it. Default: root."""
    cache: ClusterPath | None = None
    """Where downloads and tokenised data go. All nodes must share it. Default: .cache-{user} under root."""
    node_local: ClusterPath | None = None
    """A folder on each node's own disk. Training copies its tokens there, and leaves nothing behind."""
    quota: Size | None = None
    """The most that one run may have on disk at once. A plan that exceeds it fails in prepare."""


class Gpus(Model):
    type: Annotated[str, Field(min_length=1, max_length=64)] | None = None
    """What the GPUs are, such as H200, for messages and estimates. To choose among kinds, use scheduling."""
    per_node: int = Field(8, ge=1, le=1024)
    """GPUs in one node."""
    memory: Size | None = None
    """The memory of one GPU. With it, a model that cannot fit is refused before GPUs are asked for."""
    price_per_hour: float | None = Field(None, ge=0)
    """The price of one GPU hour, for status.cost."""
    emulated: bool = False
    """Compute on CPUs, for test clusters whose GPUs are not real. Without it, a GPU job that finds none fails."""


class StagePlacement(Model):
    resources: JobResources = JobResources()
    """Overrides the run's and the profile's resources for this stage."""
    scheduling: Scheduling = Scheduling()
    """Overrides the run's and the profile's scheduling for this stage. With partitions of its own, the stage
    inherits no constraint or reservation."""


class ProfileSpec(Model):
    rules = (
        Rule(
            "tenants must list each namespace once",
            "self.tenants.all(a, self.tenants.exists_one(b, b.__namespace__ == a.__namespace__))",
            lambda self: len({tenant.namespace for tenant in self.tenants}) == len(self.tenants),
        ),
        Rule(
            "slurm.tokenSecretRef serves one user, so all tenants must name the same; use jwtKeySecretRef for more",
            "!has(self.slurm.tokenSecretRef) || self.tenants.all(t, t.user == self.tenants[0].user)",
            lambda self: not (self.slurm and self.slurm.token_secret_ref) or len({t.user for t in self.tenants}) <= 1,
        ),
    )

    slurm: Slurm
    """How to reach Slurm."""
    tenants: list[Tenant] = Field(max_length=256)
    """Which namespaces may run here, and as whom. A namespace that is not listed gets nothing."""
    storage: Storage
    """Folders on the cluster's shared storage."""
    runtime: Runtime = Runtime()
    """The Python that jobs run in. Default: managed."""
    gpus: Gpus = Gpus()
    """The cluster's GPUs."""
    resources: JobResources = JobResources()
    """Defaults for runs."""
    scheduling: Scheduling = Scheduling()
    """Defaults for runs. Its exclude always applies."""
    env: list[EnvVar] = Field([], max_length=64)
    """Environment variables for every job. Set PATH if srun and scontrol are not in a standard place."""
    source_files: list[ClusterPath] = Field([], max_length=16)
    """Files on the nodes that bash sources in order as each job starts, such as the site's NCCL setup, or a file with
    `module load`. {user} is filled in."""
    offline: bool = False
    """Compute nodes have no network. Jobs never try it, and read what `slurmtune fetch` has put in storage.cache."""
    prepare: StagePlacement = StagePlacement()
    """Placement of the prepare stage, which needs no GPU."""
    evaluate: StagePlacement = StagePlacement()
    """Placement of the evaluate stage, which takes the fewest GPUs that hold the model."""
    stop_grace: Duration = "5m"
    """How long before its time limit a job is told to save, and how long a job that is stopped has to do so."""
    hang_timeout: Duration = "20m"
    """A GPU job that shows no progress for this long is ended and resumed. Loading and saving get a tenth of a
    second for each megabyte on top."""
    access: Access | None = None
    """How the command line reaches the cluster's files."""

    def tenant(self, namespace: str) -> Tenant | None:
        return next((tenant for tenant in self.tenants if tenant.namespace == namespace), None)

    def connection(self, user: str) -> "Connection":
        return Connection(slurm=self.slurm, user=user)


class ControllerSettings(Model):
    scheduling: Scheduling | None = None
    """Where the controller's job goes. Default: where prepare goes, or else any partition that takes it."""
    python: ClusterPath | None = None
    """A Python on the nodes that has slurmtune. Default: the one that runs the command."""


class StandaloneSpec(ProfileSpec):
    """The spec in a user's own profile file. Every namespace runs as that user, through Slurm's commands."""

    slurm: Slurm | None = None  # type: ignore[assignment]
    """Not used."""
    tenants: list[Tenant] = Field([], max_length=256)
    """An account or limits for single namespaces. Their users are not used."""
    account: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    """The Slurm account to charge. Default: the user's."""
    min_gpus: int = Field(0, ge=0, le=1)
    """1 where no job starts without a GPU. Jobs that need none then hold one."""
    controller: ControllerSettings = ControllerSettings()
    """The job that moves runs on while no command does."""
    _user: str = PrivateAttr("")

    def for_user(self, user: str) -> "StandaloneSpec":
        own = self.model_copy()
        own._user = user
        return own

    def tenant(self, namespace: str) -> Tenant:
        listed = super().tenant(namespace) or Tenant.model_construct(namespace=namespace, user="")
        return listed.model_copy(update={"user": self._user, "account": listed.account or self.account})

    def connection(self, user: str) -> "Connection":
        return Connection(user=user)


class ProfileStatus(Model):
    slurm_version: str | None = None
    """Slurm's release."""
    api_version: str | None = None
    """The version of slurmrestd's API in use."""
    conditions: list[Condition] = []
    """Ready: Slurm answers with the profile's credentials."""
    observed_generation: int = -1
    """The generation of the spec that this status is about."""


class SlurmProfile(Resource):
    """A Slurm cluster, its storage, and the namespaces that may use it."""

    kind: Literal["SlurmProfile"] = "SlurmProfile"
    spec: ProfileSpec
    """The cluster's settings."""
    status: ProfileStatus = ProfileStatus()
    """Whether the operator can reach Slurm."""


class Connection(Model):
    slurm: Slurm | None = None
    """The endpoint and its credentials. Absent without Kubernetes, where Slurm's commands run as the caller."""
    user: str
    """The Slurm user."""

    @property
    def url(self) -> str | None:
        return self.slurm.url if self.slurm else None

    def is_like(self, other: "Connection") -> bool:
        """The same user on the same cluster, whatever the credentials."""
        return (self.url, self.user) == (other.url, other.user)

    def __hash__(self) -> int:
        return hash((self.url, self.user))
