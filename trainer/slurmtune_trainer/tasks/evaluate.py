"""Scoring alone. Its entry in the API's TASK_DEFAULTS says that it trains nothing."""

from slurmtune_trainer.tasks.sft import Sft


class Evaluate(Sft):
    title = "Evaluation"


TASK = Evaluate
