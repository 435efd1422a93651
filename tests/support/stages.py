"""Runs the trainer's stages without Slurm: in this process, or as real ranks in processes of their own."""

import math
import multiprocessing
import os
import signal
import uuid

from slurmtune_api.order import Order
from slurmtune_api.recipe import Recipe
from slurmtune_api.report import Report
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import Ownership
from slurmtune_trainer.job import Job, Seat
from slurmtune_trainer.launcher.allocation import reserve_port
from slurmtune_trainer.stages import run_stage
from slurmtune_trainer.workspace import Workspace


class Stages:
    def __init__(self, root, model, rows, **recipe):
        self.root = root
        training = {"maxSteps": 8, "batchSize": 4, "learningRate": 3e-3} | recipe.pop("training", {})
        sources = {"model": {"source": str(model)}, "datasets": [{"source": str(rows)}], "training": training}
        self.recipe = Recipe.model_validate(sources | recipe)
        self.fingerprint = None

    def order(self, stage, **fields):
        folders = {name: str(self.root / name) for name in ("directory", "scratch", "cache")}
        fields = {"fingerprint": self.fingerprint, "cpus_per_rank": 1} | folders | fields
        return Order(job=uuid.uuid4().hex, stage=stage, recipe=self.recipe, **fields)

    @property
    def workspace(self):
        return Workspace(self.order("train"))

    def _new_job(self, stage, **fields):
        order = self.order(stage, **fields)
        Ownership(self.root / "directory", order.job).take()
        return order

    def run(self, stage, at_step=None, deadline=math.inf, **fields):
        """`at_step` maps a step to what happens when it is reported."""
        report, at_step = {}, dict(at_step or {})

        def hear(message):
            report.update(message.get("report", {}))
            at_step.pop(report.get("progress", {}).get("step"), lambda: None)()

        run_stage(Job(self._new_job(stage, **fields), hear, deadline=deadline))
        self.fingerprint = report["fingerprint"]
        return Report.model_validate(report)

    def train(self, **options):
        self.run("prepare")
        self.run("train", **options)
        return self.workspace.adapter

    def train_on_ranks(self, ranks, terminate_last_rank_at=None):
        """Each rank's way of ending."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["slurmtune_trainer.train.loop", "transformers.models.llama.modeling_llama"])
        order = self._new_job("train", ranks=ranks, hang_timeout_seconds=240)
        with reserve_port() as port, context.Pool(ranks) as pool:
            stops = [None] * (ranks - 1) + [terminate_last_rank_at]
            work = [(order, Seat(rank, ranks), port.getsockname()[1], stops[rank]) for rank in range(ranks)]
            return pool.starmap(_rank, work, chunksize=1)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def _rank(order, seat, port, terminate_at):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    os.environ.update(MASTER_ADDR="unused-on-one-node", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    steps = iter(range(1, 10**6))
    register_optimizer_step_pre_hook(lambda *_: terminate() if next(steps) == terminate_at else None)
    try:
        run_stage(Job(order, lambda _: None, seat))
    except StageError as error:
        return str(error)
    return "done"
