"""The stages. Each imports its libraries only when it runs, since that takes seconds."""

import os

from slurmtune_trainer.driver import explain_vllm_failure
from slurmtune_trainer.errors import StageError
from slurmtune_trainer.job import Job


def run_stage(job: Job) -> None:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(job.workspace.cache / "kernels"))  # read as torch is imported
    match job.order.stage:
        case stage if job.order.is_checkup:
            from slurmtune_trainer import checkup

            (checkup.before_gpus if stage == "prepare" else checkup.on_gpus)(job)
        case "prepare" if job.order.serving:
            from slurmtune_trainer.serve import prepare as menu

            menu.prepare(job)
        case "serve":
            from slurmtune_trainer.serve.stage import serve

            try:
                serve(job)
            except StageError as error:
                if error.reason == "EngineFailed" and (known := explain_vllm_failure(job.order.runtime)):
                    raise known from error
                raise
        case "prepare":
            from slurmtune_trainer.prepare import prepare

            prepare(job)
        case "train":
            from slurmtune_trainer.train.stage import train

            train(job)
        case "evaluate":
            from slurmtune_trainer.evaluate.stage import evaluate

            evaluate(job)
