"""An endpoint's stages without Slurm, and the official client against it."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import openai

from slurmtune_api.job_spec import KEY_VARIABLE, JobSpec
from slurmtune_api.report import Report
from slurmtune_api.status import Parent, Work
from slurmtune_operator.endpoint.serving import recipe_and_serving
from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.core.files import Ownership
from slurmtune_trainer.launcher.allocation import LISTEN_VARIABLE
from slurmtune_trainer.stages.dispatch import run_stage
from slurmtune_trainer.stages.job import Job
from support.objects import an_endpoint

KEY = "s3cret-of-the-endpoint"


def client_of(address, key=KEY):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, max_retries=0)


class Endpoint:
    def __init__(self, root, runs=None, job_spec=None, key=f"{KEY}\n", **spec):
        """`runs` are Stages by name."""
        served = {
            name: Parent(fingerprint=run.fingerprint, directory=str(run.root / "directory"))
            for name, run in (runs or {}).items()
        }
        subject = an_endpoint(**{"engine": "transformers"} | ({"runs": list(served)} if served else {}) | spec)
        recipe, serving = recipe_and_serving(subject, Work(served=served))
        folders = {name: str(root / name) for name in ("directory", "scratch", "cache")}
        self._fields = folders | {"recipe": recipe, "serving": serving, "cpus_per_rank": 1} | (job_spec or {})
        self._root, self._variables = root, {KEY_VARIABLE: key, LISTEN_VARIABLE: "127.0.0.1"}

    def _job(self, stage, hear):
        job_spec = JobSpec(job=uuid.uuid4().hex, stage=stage, **self._fields)
        Ownership(self._root / "directory", job_spec.job).take()
        return Job(job_spec, lambda message: hear(message.get("report", {})))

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
                visits[0].add_done_callback(lambda _: setattr(job.stop, "requested", True))

        job = self._job("serve", hear)
        with ThreadPoolExecutor(1) as pool, patch.dict(os.environ, self._variables):
            try:
                run_stage(job)
            except StageError as ending:
                for done in visits:
                    done.result()
                assert visits or not visit, ending
                return ending
