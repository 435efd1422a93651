"""An answer to each row. Its entry in the API's TASK_DEFAULTS leads it to the stages in stages/predict*.py."""

from slurmtune_trainer.tasks.sft import Sft


class Predict(Sft):
    title = "Prediction"


TASK = Predict
