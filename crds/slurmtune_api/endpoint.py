"""FineTuneEndpoint: a base model and the results of runs, served by one Slurm job over the OpenAI API."""

import re
from typing import Annotated, Literal

from pydantic import Field

from slurmtune_api.base import Rule
from slurmtune_api.meta import Resource
from slurmtune_api.placement import JobPlacement, JobResources, SecretKeySelector
from slurmtune_api.recipe import BaseModelSpec
from slurmtune_api.status import WorkloadStatus
from slurmtune_api.units import Duration, KubernetesName

Engine = Literal["vllm", "transformers"]
EndpointState = Literal["Pending", "Preparing", "Queued", "Starting", "Serving", "Suspended", "Failed"]
SERVICE_PORT = 8000


class EndpointResources(JobResources):
    gpus: int = Field(1, ge=0, le=1024)
    """GPUs of one node, over which the model is split; 0 serves on CPUs."""


class EndpointSpec(JobPlacement):
    rules = (
        Rule(
            "set exactly one of runs and model",
            "(has(self.runs) && self.runs.size() > 0) != has(self.model)",
            lambda self: bool(self.runs) != bool(self.model),
        ),
        Rule(
            "model needs trained weights in source: to serve a run, name it in runs",
            "!has(self.model) || !(has(self.model.fromRun) || (has(self.model.fromScratch) && self.model.fromScratch))",
            lambda self: not (self.model and (self.model.from_run or self.model.from_scratch)),
        ),
        Rule(
            "model.addTokens is for runs: a result brings its own tokens",
            "!has(self.model) || !has(self.model.addTokens) || self.model.addTokens.size() == 0",
            lambda self: not (self.model and self.model.add_tokens),
        ),
        Rule(
            "vllm needs a GPU: set engine to transformers, or raise resources.gpus",
            "(has(self.engine) && self.engine != 'vllm') || !has(self.resources) || !has(self.resources.gpus) || "
            "self.resources.gpus > 0",
            lambda self: self.engine != "vllm" or self.resources.gpus,
        ),
        Rule(
            "engineArgs applies only to vllm",
            "!has(self.engineArgs) || self.engineArgs.size() == 0 || !has(self.engine) || self.engine == 'vllm'",
            lambda self: self.engine == "vllm" or not self.engine_args,
        ),
    )

    runs: list[KubernetesName] = Field([], max_length=16)
    """Runs of this namespace with one base model. Each is served by its name once all have succeeded, and a run
    that is retrained is followed. The base model is served by the name of its source."""
    model: BaseModelSpec | None = None
    """In place of runs: a model to serve by the name of its source. Its adapter is served by the endpoint's name."""
    engine: Engine = "vllm"
    """vllm is fast, and needs GPUs. transformers is slower, serves every adapter, and also runs on CPUs."""
    engine_args: list[Annotated[str, Field(max_length=2048)]] = Field([], max_length=64)
    """More options for vllm serve, such as --max-model-len=8192. They override slurmtune's own."""
    api_key_secret_ref: SecretKeySelector
    """The key that every request must carry. A new value takes effect with the next job."""
    idle_timeout: Duration = "1h"
    """After this long with no request, the job ends and gives its GPUs back."""
    resources: EndpointResources = EndpointResources()
    """What the job asks Slurm for. At its time limit, another takes its place."""
    suspend: bool = False
    """Ends the job and frees its GPUs. Set it back to false to serve again."""


class EndpointStatus(WorkloadStatus):
    state: EndpointState | None = None
    """The endpoint's phase. It is Serving only while its job answers health probes."""
    url: str | None = None
    """The base URL for an OpenAI client. On Kubernetes it is a Service's, and stays the same from job to job.
    On a login node it is the job's own."""
    address: str | None = None
    """The host and port of the job, while it answers."""
    models: list[str] = []
    """The model names that it serves."""


class FineTuneEndpoint(Resource):
    """Serves the results of runs, and their base model, from a Slurm job, over the OpenAI API."""

    rules = (
        Rule(
            "metadata.name also names a Service: up to 63 lower-case letters, digits and -, a letter first",
            "self.metadata.name.matches('^[a-z][a-z0-9-]{0,62}$')",
            lambda self: re.fullmatch("[a-z][a-z0-9-]{0,62}", self.metadata.name),
        ),
    )

    kind: Literal["FineTuneEndpoint"] = "FineTuneEndpoint"
    spec: EndpointSpec
    """What to serve, and where. An edit replaces the job."""
    status: EndpointStatus = EndpointStatus()
    """What has happened so far."""

    @property
    def is_seen(self) -> bool:
        return self.has_seen(self.status.observed_generation, self.status.work.inputs.rerun)

    @property
    def is_at_rest(self) -> bool:
        return self.is_seen and self.status.state in ("Failed", "Suspended")
