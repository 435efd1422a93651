"""The stages. Each imports its libraries only when it runs, since that takes seconds."""

import os

from slurmtune_trainer.core.errors import StageError
from slurmtune_trainer.modeling.driver import explain_vllm_failure
from slurmtune_trainer.stages.job import Job


def run_stage(job: Job) -> None:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(job.workspace.cache / "kernels"))  # read as torch is imported
    match job.spec.stage:
        case stage if job.spec.selftest_seconds:
            from slurmtune_trainer.stages.selftest import jobs

            (jobs.before_gpus if stage == "prepare" else jobs.on_gpus)(job)
        case stage if job.spec.is_checkup:
            from slurmtune_trainer.stages import doctor

            (doctor.before_gpus if stage == "prepare" else doctor.on_gpus)(job)
        case "prepare" if job.spec.serving:
            from slurmtune_trainer.stages import prepare_endpoint

            prepare_endpoint.prepare(job)
        case "serve":
            from slurmtune_trainer.stages.serve import serve

            try:
                serve(job)
            except StageError as error:
                if error.reason == "EngineFailed" and (known := explain_vllm_failure(job.spec.runtime)):
                    raise known from error
                raise
        case "prepare" if job.spec.recipe.predicts:
            from slurmtune_trainer.stages import predict_prepare

            predict_prepare.prepare(job)
        case "train" if job.spec.recipe.predicts:
            from slurmtune_trainer.stages.predict import predict

            predict(job)
        case "prepare":
            from slurmtune_trainer.stages.prepare import prepare

            prepare(job)
        case "train":
            from slurmtune_trainer.stages.train import train

            train(job)
        case "evaluate":
            from slurmtune_trainer.stages.evaluate import evaluate

            evaluate(job)
