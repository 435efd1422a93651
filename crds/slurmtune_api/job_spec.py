"""What the operator tells a job. It travels as JSON in an environment variable, so no user text meets a shell."""

import re

from slurmtune_api.base import Model
from slurmtune_api.endpoint import EndpointSpec, Engine
from slurmtune_api.evaluation import Evaluation, Output
from slurmtune_api.placement import Checkpoint, Strategy, Tracker
from slurmtune_api.profile import Gpus
from slurmtune_api.recipe import Recipe
from slurmtune_api.results import Stage
from slurmtune_api.run import RunSpec
from slurmtune_api.runtime import Runtime
from slurmtune_api.units import size_bytes

KEY_VARIABLE = "SLURMTUNE_API_KEY"
SELFTEST_PREFIX = "train="  # in the checkup annotation, before the seconds to train for


def selftest_seconds(checkup_annotation: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(f"{SELFTEST_PREFIX}([0-9]{{1,9}})", checkup_annotation)) else None


class Hardware(Model):
    """What training asks for. Every stage is told, so that prepare can plan for it."""

    gpus: int = 1
    strategy: Strategy = "auto"
    expert_parallel: int | None = None
    nodes: int | None = None
    per_node: int = 8
    type: str | None = None
    memory_bytes: int | None = None
    price_per_hour: float | None = None
    emulated: bool = False
    has_bf16: bool = True

    @classmethod
    def of(cls, spec: RunSpec | EndpointSpec, gpus: Gpus) -> "Hardware":
        return cls(
            gpus=spec.resources.gpus,
            strategy=spec.resources.strategy if isinstance(spec, RunSpec) else "auto",
            expert_parallel=spec.resources.expert_parallel if isinstance(spec, RunSpec) else None,
            nodes=spec.resources.nodes if isinstance(spec, RunSpec) else None,
            per_node=gpus.per_node,
            type=gpus.type,
            memory_bytes=size_bytes(gpus.memory) if gpus.memory and spec.resources.gpus else None,
            price_per_hour=gpus.price_per_hour,
            emulated=gpus.emulated,
            has_bf16=not re.search(r"[PV]100|T4\b", (gpus.type or "").upper()),
        )


class Serving(Model):
    """The part of a job spec that only endpoints have. With no runs, the model is the recipe's."""

    name: str
    runs: dict[str, str] = {}
    """The folder with each run's result."""
    engine: Engine
    engine_args: list[str] = []
    idle_seconds: int


class JobSpec(Model):
    job: str
    """A name that no other job has."""
    stage: Stage
    recipe: Recipe
    evaluation: Evaluation = Evaluation()
    output: Output = Output()
    checkpoint: Checkpoint = Checkpoint()
    tracking: list[Tracker] = []
    finish: bool = False
    fingerprint: str | None = None
    """If set, prepare resolves no input again, and only reports what is on disk."""
    parent: str | None = None
    """The folder with the result of model.fromRun."""
    teacher: str | None = None
    """The same for distill.teacher.fromRun."""
    recovers: str | None = None
    """The name of a job whose ledger entry is to be reported, in place of running a stage."""
    serving: Serving | None = None
    is_checkup: bool = False
    """The stage only checks the cluster, for slurmtune doctor."""
    selftest_seconds: int | None = None
    """With doctor --train: for how long it trains random models, in place of those checks."""

    runtime: Runtime = Runtime()
    directory: str
    scratch: str
    cache: str
    node_local: str | None = None
    quota_bytes: int | None = None
    offline: bool = False

    hardware: Hardware = Hardware()
    gpus: int = 0
    """GPUs that this job holds."""
    ranks: int = 1
    cpus_per_rank: int | None = None
    stop_grace_seconds: int = 300
    hang_timeout_seconds: int = 1200
    budget_seconds: float | None = None
    """How long the job may hold its GPUs before the run's budget is spent."""
    variables: list[str] = []
    """The environment variables that the run and its profile set."""
    secret_variables: list[str] = []
    """Variables whose values must never reach a report or a log."""

    @property
    def cuda(self) -> bool:
        return self.gpus > 0 and not self.hardware.emulated
