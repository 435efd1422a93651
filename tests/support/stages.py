"""Runs the trainer's stages without Slurm: in this process, or as real ranks in processes of their own."""

import math
import multiprocessing
import os
import signal
import uuid
from contextlib import nullcontext
from unittest.mock import patch

from slurmtune_api.job_spec import JobSpec
from slurmtune_api.recipe import Recipe
from slurmtune_api.report import Report
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import Ownership
from slurmtune_trainer.core.records import LossHistory, load
from slurmtune_trainer.launcher.allocation import reserve_port
from slurmtune_trainer.modeling.mesh import RankInfo
from slurmtune_trainer.runtime.workspace import Workspace
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job


class Stages:
    def __init__(self, root, model, rows, job_spec=None, **recipe):
        """`job_spec` holds fields that every job of the run is given."""
        self.root, self._fields = root, job_spec or {}
        training = {"maxSteps": 8, "batchSize": 4, "learningRate": 3e-3} | recipe.pop("training", {})
        model_spec = model if isinstance(model, dict) else {"source": str(model)}
        sources = {"model": model_spec, "datasets": [{"source": str(rows)}], "training": training}
        self.recipe = Recipe.model_validate(sources | recipe)
        self.fingerprint = None

    def job_spec(self, stage, **fields):
        folders = {name: str(self.root / name) for name in ("directory", "scratch", "cache")}
        fields = {"fingerprint": self.fingerprint, "cpus_per_rank": 1} | folders | self._fields | fields
        return JobSpec(job=uuid.uuid4().hex, stage=stage, recipe=self.recipe, **fields)

    @property
    def workspace(self):
        return Workspace(self.job_spec("train"))

    def new_job(self, stage, **fields):
        job_spec = self.job_spec(stage, **fields)
        Ownership(self.root / "directory", job_spec.job).take()
        return job_spec

    def run(self, stage, at_step=None, deadline=math.inf, **fields):
        """`at_step` maps a step to what happens when it is reported."""
        report, at_step = {}, dict(at_step or {})

        def hear(message):
            report.update(message.get("report", {}))
            at_step.pop(report.get("progress", {}).get("step"), lambda: None)()

        # A random model never ends an answer, so those for chatLoss would be most of every scoring.
        brief = patch("slurmtune_trainer.metrics.evaluator.CHAT_ANSWER_TOKENS", 4)
        with brief if stage == "evaluate" else nullcontext():
            run_stage(Job(self.new_job(stage, **fields), hear, deadline=deadline))
        self.fingerprint = report["fingerprint"]
        return Report.model_validate(report)

    def train(self, **options):
        self.run("prepare")
        self.run("train", **options)
        return self.result

    def finish(self, **fields):
        """The last report of all the stages that are left, with the plan of the first."""
        report = first = self.run("prepare", **fields)
        while report.next != "done":
            report = self.run(report.next, **fields)
        return report.model_copy(update={"plan": first.plan})

    @property
    def result(self):
        return self.workspace.model if self.recipe.tuning == "full" else self.workspace.adapter

    @property
    def losses(self):
        return load(LossHistory, self.workspace.training_file).losses

    def train_on_ranks(self, ranks, terminate_last_rank_at=None, strategy="auto", before=None, emulated=True):
        """Each rank's way of ending."""
        context = multiprocessing.get_context("forkserver" if emulated else "spawn")  # CUDA survives no fork
        context.set_forkserver_preload(
            ["slurmtune_trainer.stages.train", "transformers.models.llama.modeling_llama", "bitsandbytes"]
        )
        hardware = {"gpus": ranks, "strategy": strategy, "emulated": emulated}
        job_spec = self.new_job("train", ranks=ranks, gpus=ranks, hardware=hardware, hang_timeout_seconds=240)
        with reserve_port() as port, context.Pool(ranks) as pool:
            stops = [None] * (ranks - 1) + [terminate_last_rank_at]
            work = [
                (job_spec, RankInfo(rank, ranks, rank), port.getsockname()[1], stops[rank], before)
                for rank in range(ranks)
            ]
            endings = dict(pool.imap_unordered(_rank, work))  # the first crash ends the test, and with it the others
            return [endings[rank] for rank in range(ranks)]


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def _rank(work):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    job_spec, rank_info, port, terminate_at, before = work
    os.environ.update(MASTER_ADDR="unused-on-one-node", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    if before:
        before()

    def after_step(optimizer, *_):
        if int(next(iter(optimizer.state.values()))["step"]) == terminate_at:
            terminate()

    register_optimizer_step_post_hook(after_step)
    try:
        run_stage(Job(job_spec, lambda _: None, rank_info))
    except StageError as error:
        return rank_info.rank, str(error)
    return rank_info.rank, "done"
