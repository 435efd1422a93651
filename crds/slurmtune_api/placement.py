"""The part of a run's spec that says where and how it runs. None of it changes the weights."""

from typing import Annotated, Literal

from pydantic import Field, PrivateAttr

from slurmtune_api.base import Model, Rule, matching
from slurmtune_api.recipe import StepsOrEpoch
from slurmtune_api.units import DURATION, Duration, KubernetesName, Size, SlurmName, count_or_text

HostList = Annotated[
    str, Field(max_length=512), matching(r"[\w.,\[\]-]+", "must be a node name, or a range such as node-[0-3]")
]
SecretKey = Annotated[str, Field(min_length=1, max_length=253)]
Strategy = Literal["auto", "ddp", "fsdp"]
Tracker = Literal["tensorboard", "wandb", "mlflow"]


class JobResources(Model):
    cpus_per_gpu: int | None = Field(None, ge=1, le=1024)
    """CPU cores for each GPU; a job with no GPU gets one such share. Default: the profile's, or 4; prepare's is 2."""
    memory_per_gpu: Size | None = None
    """Host memory for each GPU; a job with no GPU gets one such share. Default: the profile's, or 16Gi;
    prepare's is 10Gi."""
    time_limit: Duration | None = None
    """The limit for one attempt, in whole minutes. Training that reaches it saves and goes on in a new job.
    Default: the profile's, or what the partition and QoS give, up to a day."""


class Resources(JobResources):
    rules = (
        Rule(
            "nodes cannot exceed gpus: each node needs at least one",
            "!has(self.nodes) || self.nodes == 1 || (has(self.gpus) && self.nodes <= self.gpus)",
            lambda self: (self.nodes or 1) <= max(self.gpus, 1),
        ),
        Rule(
            "expertParallel must divide gpus",
            "!has(self.expertParallel) || self.expertParallel <= 1 || "
            "(has(self.gpus) && self.gpus > 0 && self.gpus % self.expertParallel == 0)",
            lambda self: not self.spreads_experts or (self.gpus > 0 and self.gpus % (self.expert_parallel or 1) == 0),
        ),
        Rule(
            "expertParallel shards the model: leave out strategy ddp",
            "!has(self.expertParallel) || self.expertParallel <= 1 || !has(self.strategy) || self.strategy != 'ddp'",
            lambda self: not self.spreads_experts or self.strategy != "ddp",
        ),
    )

    gpus: int = Field(1, ge=0, le=65536)
    """GPUs in all; 0 trains on CPUs."""
    nodes: int | None = Field(None, ge=1, le=65536)
    """How many nodes share the GPUs. Default: the fewest that hold them."""
    strategy: Strategy = "auto"
    """ddp: each GPU holds the whole model. fsdp: each holds a part. auto: the fastest that fits."""
    expert_parallel: int | None = Field(None, ge=1, le=65536)
    """Over how many GPUs a mixture's experts are spread. It must divide gpus and the number of experts, and 1 turns
    expert parallelism off. Default: the plan chooses."""

    @property
    def spreads_experts(self) -> bool:
        return (self.expert_parallel or 1) > 1


class Mail(Model):
    user: SlurmName
    """The address that Slurm writes to."""
    events: list[Literal["BEGIN", "END", "FAIL", "RESULT"]] = Field(["FAIL"], min_length=1, max_length=4)
    """When Slurm writes. RESULT: once, when the run has succeeded or has failed for good. The others: for each job of
    the run."""


class Scheduling(Model):
    partitions: list[SlurmName] = Field([], max_length=32)
    """Partitions that the job may start in. Default: the cluster's."""
    qos: SlurmName | None = None
    """The quality of service. Default: the Slurm user's."""
    exclude: list[HostList] = Field([], max_length=64)
    """Nodes to stay off, such as node-[0-1]. The profile's are always added."""
    constraint: Annotated[str, Field(min_length=1, max_length=512)] | None = None
    """Features that the nodes must have, as for sbatch --constraint."""
    reservation: SlurmName | None = None
    """The reservation to run in."""
    mail: Mail | None = None
    """Mail from Slurm."""


class Checkpoint(Model):
    every: Annotated[
        int | Annotated[str, Field(max_length=24)],
        count_or_text(1, DURATION, "must be a number of steps, or a duration such as 15m"),
    ] = "15m"
    """A duration, or a number of steps. A job that is told to stop also saves."""
    keep: int = Field(2, ge=1, le=1000)
    """How many checkpoints to keep. They are removed once the result is safe, but for those that a longer run could
    go on from."""
    snapshots: StepsOrEpoch | None = None
    """A number of steps, or epoch: that often, also keep a result that PEFT or Transformers can load, in
    snapshots/step-N beside the adapter."""


class Budget(Model):
    gpu_hours: float | None = Field(None, gt=0)
    """The most GPU hours: of a run's current recipe, or of a sweep's or an endpoint's life. Reaching it suspends the
    work at a checkpoint; raise it to go on."""
    _ceiling: float | None = PrivateAttr(None)

    def cap(self, gpu_hours: float | None) -> None:
        """Sets the tenant's ceiling. It is no field, so an edit to a tenant's limits is no edit to its runs."""
        self._ceiling = gpu_hours

    @property
    def limit(self) -> float | None:
        return min(filter(None, [self.gpu_hours, self._ceiling]), default=None)


class SecretKeySelector(Model):
    name: KubernetesName
    """A Secret in the same namespace."""
    key: SecretKey
    """The key in that Secret."""


class EnvSource(Model):
    secret_key_ref: SecretKeySelector
    """Takes the value from a Secret. The run waits until it exists."""


class EnvVar(Model):
    rules = (
        Rule(
            "set exactly one of value and valueFrom",
            "has(self.value) != has(self.valueFrom)",
            lambda self: (self.value is None) != (self.value_from is None),
        ),
    )

    name: Annotated[
        str,
        Field(max_length=128),
        matching("[A-Za-z_][A-Za-z0-9_]*", "must be a variable's name: letters, digits and _"),
        Rule(
            "must not start with SLURMTUNE_, which is reserved",
            "!self.startsWith('SLURMTUNE_')",
            lambda name: not name.startswith("SLURMTUNE_"),
        ),
    ]
    """The variable's name."""
    value: Annotated[str, Field(max_length=16384)] | None = None
    """Its value, passed as it stands. Only a search path may name itself, as in /opt/bin:$PATH, to extend the
    profile's value."""
    value_from: EnvSource | None = None
    """Where its value comes from."""


class JobPlacement(Model):
    """What runs and endpoints have in common."""

    profile: KubernetesName = "default"
    """The SlurmProfile that says which cluster, user and storage to use."""
    scheduling: Scheduling = Scheduling()
    """Where in the cluster the jobs queue. Default: the profile's."""
    budget: Budget = Budget()
    """A limit on what the jobs may spend. It holds even while the operator is down."""
    retries: int = Field(3, ge=0, le=100)
    """How often a crashed job is tried again. Preemptions, time limits and failed nodes spend none."""
    env: list[EnvVar] = Field([], max_length=64)
    """Environment variables for the jobs, such as HF_TOKEN. They override the profile's."""


class Placement(JobPlacement):
    resources: Resources = Resources()
    """What training asks Slurm for."""
    checkpoint: Checkpoint = Checkpoint()
    """How often training saves."""
    tracking: list[Tracker] = Field([], max_length=3)
    """Where to send losses and scores. All attempts make one run there. Addresses and keys come from env."""
