"""A rank's worker: the process that computes. It reads requests from standard input, and runs the real stages."""

import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version

import torch

from slurmtune_api.exits import Exit
from slurmtune_api.job_spec import JobSpec
from slurmtune_api.report import Report
from slurmtune_api.results import Optimization
from slurmtune_trainer.core.errors import StageError, first_line
from slurmtune_trainer.core.records import Prepared
from slurmtune_trainer.data.sampler import rows_of_step
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.launcher.channel import Message
from slurmtune_trainer.modeling.device import choose_device, has_bf16
from slurmtune_trainer.modeling.driver import find_gpu
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.planning.plan import optimizations_of
from slurmtune_trainer.runtime.reporter import Reporter
from slurmtune_trainer.runtime.tracking.trackers import Trackers
from slurmtune_trainer.stages.evaluate import evaluate
from slurmtune_trainer.stages.job import Job
from slurmtune_trainer.stages.selftest.messages import Reply, Request, Step
from slurmtune_trainer.stages.selftest.parity import compare_with_plain_path
from slurmtune_trainer.stages.selftest.results import Gpu, Host
from slurmtune_trainer.stages.train import train_in
from slurmtune_trainer.training.distributed import ProcessGroup

_PACKAGES = ("torch", "transformers", "peft", "accelerate", "trl", "bitsandbytes", "triton", "fla-core")


class _ObservedJob(Job):
    """Keeps what a job would send to the launcher and to a tracker."""

    def __init__(self, request: Request, rank_info: RankInfo, heartbeat: Callable[[], None]) -> None:
        super().__init__(request.spec, self._receive, rank_info)
        self._heartbeat, self._stop_at, self._seconds = heartbeat, request.stop_at, 0.0
        self.report: Message = {}
        self.steps: list[Step] = []

    def _receive(self, message: Message) -> None:
        self._heartbeat()
        self.report |= (update := message.get("report", {}))
        if self.steps and (usage := Report.model_validate(update).usage):
            self.steps[-1].seconds += usage.step_seconds - self._seconds
            self._seconds = usage.step_seconds

    def trackers(self, prepared: Prepared, first_step: int | None = None) -> Trackers:
        return _Recorder(self._record) if first_step else super().trackers(prepared)

    def _record(self, step: int, values: dict[str, float]) -> None:
        loss, norm, holdout = values["train/loss"], values["train/gradient_norm"], values.get("holdout/loss")
        self.steps.append(Step(number=step, loss=loss, gradient_norm=norm, holdout_loss=holdout))
        self.stop.requested |= step == self._stop_at


class _Recorder(Trackers):
    def __init__(self, record: Callable[[int, dict[str, float]], None]) -> None:
        super().__init__([], name="", key="", folder=Path(), config={})
        self._record = record

    def log(self, step: int, values: dict[str, float]) -> None:
        self._record(step, values)


class Worker:
    def __init__(self, spec: JobSpec, rank_info: RankInfo, heartbeat: Callable[[], None]) -> None:
        self._rank_info, self._heartbeat = rank_info, heartbeat
        self._device = choose_device(spec, rank_info)
        self._group = ProcessGroup(rank_info, self._device, Reporter(lambda _: heartbeat()), spec.hang_timeout_seconds)
        self._group.barrier()

    def answer(self, request: Request) -> Reply:
        gc.collect()  # the last case's model
        match request.action:
            case "join":
                return Reply(host=self._host())
            case "train":
                return self._train(request)
            case "score":
                evaluate(job := _ObservedJob(request, RankInfo(local_rank=self._rank_info.local_rank), self._heartbeat))
                return Reply(scores=Report.model_validate(job.report).scores)
            case "compare":
                return compare_with_plain_path(request, self._device, self._heartbeat)

    def _train(self, request: Request) -> Reply:
        job, layout = _ObservedJob(request, self._rank_info, self._heartbeat), request.layout
        assert layout
        prepared = job.workspace.load_prepared()
        planned = optimizations_of(prepared, job.spec.hardware, layout).used if request.kernels != "plain" else []
        wanted: list[Optimization] = [name for name in planned if name != "compiledLayers"]
        wanted += ["compiledLayers"] if request.kernels == "compiled" else []
        torch.compiler.reset()  # or earlier cases would count toward the limit of recompilations
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            train_in(job, self._group, layout, wanted)
        except StageError as error:
            if not (request.stop_at and error.code == Exit.STOPPED):
                raise
        data = TokenizedData(Path(prepared.tokens_path))
        for step in job.steps:
            rows = data.train_rows[rows_of_step(prepared.recipe.training, len(data.train_rows), step.number - 1)]
            step.tokens = sum(len(data.row(row).sequences[0].tokens) for row in rows.tolist())
        plan = Report.model_validate(job.report).plan  # only rank 0 reports
        dropped = {
            str(name): plan.skipped_savings.get(name, "") for name in wanted if plan and name not in plan.savings
        }
        return Reply(steps=job.steps, plan=plan, dropped=dropped, peak_bytes=self._peak_bytes())

    def _peak_bytes(self) -> int | None:
        if self._device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()

    def _host(self) -> Host:
        host = Host(node=os.getenv("SLURMD_NODENAME") or socket.gethostname(), versions={"python": python_version()})
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                host.versions[package] = version(package)
        if self._device.type == "cuda":
            gpu, driver = torch.cuda.get_device_properties(self._device), (found := find_gpu()) and found.driver
            host.gpu = Gpu(name=gpu.name, memory_bytes=gpu.total_memory, has_bf16=has_bf16(self._device), driver=driver)
            host.versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
        return host


def _exit_with(parent: int) -> None:
    """A worker that is busy or stuck would not notice that its supervisor was killed, and would keep its GPU."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    """The arguments are the descriptor to reply on, and the fields of RankInfo. An empty line is a heartbeat."""
    descriptor, *fields = map(int, sys.argv[1:])
    rank_info, replies, worker = RankInfo(*fields), os.fdopen(descriptor, "w", buffering=1), None
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    level = logging.INFO if rank_info.rank == 0 else None
    logging.basicConfig(format=f"%(asctime)s [{rank_info.rank}] %(message)s", level=level)
    for line in sys.stdin:
        try:
            request = Request.model_validate_json(line)
            worker = worker or Worker(request.spec, rank_info, lambda: print(file=replies))
            reply = worker.answer(request)
        except Exception as error:
            traceback.print_exception(error)
            reply = Reply(error=f"{type(error).__name__}: {first_line(error)}", trace=traceback.format_exc())
        replies.write(reply.model_dump_json() + "\n")
    os._exit(0)  # an interpreter's tear-down can hang on a broken process group


if __name__ == "__main__":
    main()
