"""The three stages. Each imports its libraries only when it runs, since that takes seconds."""

from slurmtune_trainer.job import Job


def run_stage(job: Job) -> None:
    match job.order.stage:
        case "prepare":
            from slurmtune_trainer.prepare import prepare

            prepare(job)
        case "train":
            from slurmtune_trainer.train.loop import train

            train(job)
        case "evaluate":
            from slurmtune_trainer.evaluate.verdict import evaluate

            evaluate(job)
