"""Runs one case at a time through the real stages, and judges what comes back."""

import logging
import shutil
import statistics
import time
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from slurmtune_api.base import Model
from slurmtune_api.evaluation import Evaluation
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.units import GIB, format_size
from slurmtune_trainer.core.errors import first_line
from slurmtune_trainer.core.files import Ownership, remove, write_text
from slurmtune_trainer.core.records import Prepared, load
from slurmtune_trainer.planning.memory import Layout
from slurmtune_trainer.planning.step_time import forward_flops_per_token, gpu_of
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.prepare import prepare
from slurmtune_trainer.stages.selftest import agreement
from slurmtune_trainer.stages.selftest.cases import Case, NotPossibleError
from slurmtune_trainer.stages.selftest.inputs import STEPS, Scale, recipe_of
from slurmtune_trainer.stages.selftest.messages import Reply, Request, Step
from slurmtune_trainer.stages.selftest.results import CaseResult, SelfTest
from slurmtune_trainer.stages.selftest.workers import CaseError, Workers

log = logging.getLogger(__name__)
_EVALUATION = Evaluation(prompts=4, max_new_tokens=8)


class _Preparation(Model):
    spec: JobSpec | None = None
    error: str | None = None
    trace: str = ""


class _Run(NamedTuple):
    case: Case
    steps: list[Step]
    weights: Path


def prepare_case(case: Case, spec: JobSpec, folder: Path, scale: Scale) -> None:
    """Needs no GPU. A failure is stored, and becomes the result of the cases that share this recipe."""
    if (file := _preparation_file(folder, case)).exists():
        return
    own = file.with_suffix("")
    try:
        inner = JobSpec(
            **spec.model_dump(include={"job", "runtime", "node_local", "hardware", "cpus_per_rank"}, by_alias=False),
            stage="prepare",
            recipe=recipe_of(folder / "inputs", case.family, case.method, scale, max(spec.hardware.gpus, 1)),
            evaluation=_EVALUATION,
            directory=str(own),
            scratch=str(own),
            cache=str(folder / "cache"),
        )
        Ownership(own, inner.job).take()
        prepare(job := Job(inner, lambda _: None))
        found = _Preparation(spec=inner.model_copy(update={"fingerprint": job.workspace.fingerprint}))
    except Exception as error:
        log.warning("Cannot prepare %s", own.name, exc_info=error)
        found = _Preparation(error=f"In prepare: {type(error).__name__}: {first_line(error)}")
        found.trace = traceback.format_exc()
    write_text(file, found.model_dump_json())


def _preparation_file(folder: Path, case: Case) -> Path:
    return folder / "prepared" / f"{case.family}-{case.method}.json"


class Suite:
    def __init__(self, spec: JobSpec, folder: Path, scale: Scale, workers: Workers) -> None:
        self._spec, self._folder, self._scale, self._workers = spec, folder, scale, workers
        self._references: dict[Case, _Run] = {}
        self.results = SelfTest()
        self.hung_seconds = 0.0
        self.tolerances, self.compiles = agreement.FP32, spec.cuda

    def start(self) -> None:
        """Raises CaseError if the workers cannot even meet."""
        self.results.hosts = hosts = self._workers.start()
        if gpu := hosts[0].gpu:
            found = {"type": gpu.name, "memory_bytes": gpu.memory_bytes, "has_bf16": gpu.has_bf16}
            self._spec = self._spec.model_copy(update={"hardware": self._spec.hardware.model_copy(update=found)})
            if gpu.has_bf16:
                self.tolerances, self.results.teraflops = agreement.BF16, gpu_of(gpu.name).teraflops

    def check(self, case: Case) -> CaseResult:
        result, began = CaseResult(name=case.name), time.monotonic()
        directory = self._folder / self._spec.job / case.name.replace(" ", "-")
        try:
            self._check(case, directory, result)
        except NotPossibleError as error:
            result.note("skipped", str(error))
        except CaseError as error:
            result.note("failed", str(error))
            result.trace = error.trace
            self.hung_seconds += error.hung_seconds
        except Exception as error:  # such as a result that is missing or unreadable
            result.note("failed", f"{type(error).__name__}: {first_line(error)}")
            result.trace = traceback.format_exc()
        if not any(directory in run.weights.parents for run in self._references.values()):
            remove(directory)
        result.seconds = round(time.monotonic() - began, 1)
        self.results.cases.append(result)
        return result

    def _check(self, case: Case, directory: Path, result: CaseResult) -> None:
        if case.method == "qlora" and not find_spec("bitsandbytes"):
            raise NotPossibleError("needs bitsandbytes")
        if case.kernels == "compiled" and not self.compiles:
            raise NotPossibleError("only runs on GPUs are compiled")
        spec = self._new_run(case, directory)
        prepared, hosts = Workspace(spec).load_prepared(), self.results.hosts
        self.results.parameters[case.family] = prepared.shape.parameters
        if case.kernels == "compiled" and (why := prepared.shape.unsupported.get("compiledLayers")):
            raise NotPossibleError(f"never compiled: {why}")
        mesh = case.mesh(len(hosts), len({host.node for host in hosts}), prepared.shape)
        layout = Layout(
            mesh, self._scale.token_budget, float(bool(case.checkpointing)), case.checkpointing == "selective"
        )
        request = Request(action="train", spec=spec, layout=layout, kernels=case.kernels)
        if case.what == "optimizations":
            request.action, request.tolerance = "compare", self.tolerances.optimization
            self._judge_optimizations(self._workers.run(request)[0], result)
            return
        run = self._train(case, request, prepared, result)
        if reference := self._references.get(case.reference):
            self._judge_agreement(run, reference, prepared, result)
            return
        self._references[case.reference] = run
        if case != case.reference:
            result.note("warning", "there is no unbroken ddp run to compare it with")
        self._score(spec, run, result)

    def _new_run(self, case: Case, directory: Path) -> JobSpec:
        """A copy of what prepare left, so that runs of one recipe do not find each other's work."""
        found = load(_Preparation, _preparation_file(self._folder, case))
        if not (found and found.spec):
            raise CaseError(str(found.error), found.trace) if found else CaseError("What prepare wrote has gone", "")
        shutil.copytree(found.spec.directory, directory)
        Ownership(directory, self._spec.job).take()
        shared = ("job", "hardware", "gpus", "ranks", "cpus_per_rank", "hang_timeout_seconds")
        own = {"stage": "train", "directory": str(directory), "scratch": str(directory / "scratch")}
        return found.spec.model_copy(update={name: getattr(self._spec, name) for name in shared} | own)

    def _train(self, case: Case, request: Request, prepared: Prepared, result: CaseResult) -> _Run:
        stops = [STEPS // 2, None] if case.resumed else [None]
        attempts = [self._workers.run(request.model_copy(update={"stop_at": stop})) for stop in stops]
        steps = [step for replies in attempts for step in replies[0].steps]
        result.losses = [round(step.loss, 5) for step in steps]
        if (numbers := [step.number for step in steps]) != list(range(1, STEPS + 1)):
            raise CaseError(f"It took the steps {numbers}, in place of 1 to {STEPS}", "")
        self._measure(attempts, prepared, result)
        for name, why in attempts[-1][0].dropped.items():
            result.note("warning", f"went without {name}: {why}")
        workspace = Workspace(request.spec)
        return _Run(case, steps, workspace.model if case.method == "full" else workspace.adapter)

    def _measure(self, attempts: list[list[Reply]], prepared: Prepared, result: CaseResult) -> None:
        warm = [step for replies in attempts for step in replies[0].steps[1:]]
        speed = statistics.median(step.tokens / max(step.seconds, 1e-3) for step in warm)
        result.tokens_per_second = round(speed)
        if teraflops := self.results.teraflops:
            # Useful work only: nothing for recomputing, and no gradients of frozen weights.
            flops = (3 if prepared.recipe.tuning == "full" else 2) * forward_flops_per_token(prepared)
            result.mfu = round(speed * flops / (teraflops * 1e12 * len(self.results.hosts)), 3)
        plan = attempts[-1][0].plan
        assert plan
        result.optimizations = list(plan.savings)
        result.peak_bytes = max(reply.peak_bytes or 0 for replies in attempts for reply in replies) or None
        if plan.savings:  # the plan knows nothing of the plain path
            result.planned_bytes = round(plan.memory_per_gpu_gib * GIB)
            if (excess := (result.peak_bytes or 0) - result.planned_bytes) > 0.05 * result.planned_bytes:
                result.note("warning", f"took {format_size(excess)} more memory than planned")

    def _score(self, spec: JobSpec, run: _Run, result: CaseResult) -> None:
        spec = spec.model_copy(update={"stage": "evaluate", "gpus": min(spec.gpus, 1), "ranks": 1})
        scores, in_training = (
            self._workers.run(Request(action="score", spec=spec))[0].scores,
            run.steps[-1].holdout_loss,
        )
        assert scores and in_training
        base, tuned = scores.base.loss, scores.tuned.loss
        assert base is not None and tuned is not None
        if not tuned < base:
            result.note("failed", f"learned nothing: the held-out loss went from {base:.3f} to {tuned:.3f}")
        elif not abs(tuned - in_training) <= self.tolerances.loss * base:
            result.note("failed", f"the saved result scores {tuned:.3f}, and the trained model {in_training:.3f}")
        else:
            result.note("ok", f"held-out loss {base:.2f} to {tuned:.2f}")

    def _judge_agreement(self, run: _Run, reference: _Run, prepared: Prepared, result: CaseResult) -> None:
        limits, base = self.tolerances, Path(prepared.start.model) if run.case.method == "full" else None
        only_resumed = run.case._replace(resumed=False) == reference.case
        differences = {
            "losses": (agreement.loss_difference(run.steps, reference.steps), limits.loss),
            "gradient norm": (agreement.gradient_norm_difference(run.steps, reference.steps), limits.gradient_norm),
            "weights": (
                agreement.weights_difference(run.weights, reference.weights, base),
                limits.resumed_weights if only_resumed else limits.weights,
            ),
        }
        _judge(f"from {reference.case.name}", differences, result)

    def _judge_optimizations(self, reply: Reply, result: CaseResult) -> None:
        limit, result.optimizations = self.tolerances.optimization, list(reply.comparisons)
        for name, found in reply.comparisons.items():
            if found.error:
                result.note("warning", f"{name} cannot run, so runs go without it: {found.error}")
            else:
                _judge(name, {"losses": (found.losses, limit), "gradients": (found.gradients, limit)}, result)
        for name, why in reply.unused.items():
            result.note("ok", f"{name}: not used ({why})")


def _judge(subject: str, differences: dict[str, tuple[float, float]], result: CaseResult) -> None:
    """Each difference comes with its limit."""
    over = {name: limit for name, (found, limit) in differences.items() if not found <= limit}
    parts = (
        f"{name} {found:.2g}" + (f" (over {over[name]})" if name in over else "")
        for name, (found, _) in differences.items()
    )
    result.note("failed" if over else "ok", f"{subject}: {', '.join(parts)}")
