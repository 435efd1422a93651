"""An endpoint's stages without Slurm, and the official client against it."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import openai

from slurmtune_api.order import KEY_VARIABLE, Order
from slurmtune_api.report import Report
from slurmtune_api.status import Parent, Work
from slurmtune_operator.endpoint.serving import order_of
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.files import Ownership
from slurmtune_trainer.job import Job
from slurmtune_trainer.launcher.allocation import LISTEN_VARIABLE
from slurmtune_trainer.stages import run_stage
from support.objects import an_endpoint

KEY = "s3cret-of-the-endpoint"


def client_of(address, key=KEY):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)


class Endpoint:
    def __init__(self, root, runs=None, order=None, key=f"{KEY}\n", **spec):
        """`runs` are Stages by name."""
        served = {
            name: Parent(fingerprint=run.fingerprint, directory=str(run.root / "directory"))
            for name, run in (runs or {}).items()
        }
        subject = an_endpoint(**{"engine": "transformers"} | ({"runs": list(served)} if served else {}) | spec)
        recipe, serving = order_of(subject, Work(served=served))
        folders = {name: str(root / name) for name in ("directory", "scratch", "cache")}
        self._fields = folders | {"recipe": recipe, "serving": serving, "cpus_per_rank": 1} | (order or {})
        self._root, self._variables = root, {KEY_VARIABLE: key, LISTEN_VARIABLE: "127.0.0.1"}

    def _job(self, stage, hear):
        order = Order(job=uuid.uuid4().hex, stage=stage, **self._fields)
        Ownership(self._root / "directory", order.job).take()
        return Job(order, lambda message: hear(message.get("report", {})))

    def prepare(self):
        report = {}
        with patch.dict(os.environ, self._variables):
            run_stage(self._job("prepare", report.update))
        return Report.model_validate(report)

    def serve(self, visit=None):
        """Returns how the job ended. `visit` gets its address in another thread, and the job is stopped after it."""
        visits = []

        def hear(report):
            if visit and "port" in report:
                visits.append(pool.submit(visit, f"127.0.0.1:{report['port']}"))
                visits[0].add_done_callback(lambda _: setattr(job, "stop_requested", True))

        job = self._job("serve", hear)
        with ThreadPoolExecutor(1) as pool, patch.dict(os.environ, self._variables):
            try:
                run_stage(job)
            except StageError as ending:
                for done in visits:
                    done.result()
                assert visits or not visit, ending
                return ending
