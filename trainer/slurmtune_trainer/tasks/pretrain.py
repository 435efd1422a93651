"""Pretraining: the loss of supervised fine-tuning, on blocks in which every token is an answer token."""

from slurmtune_trainer.tasks.sft import Sft


class Pretrain(Sft):
    title = "Pre-training"
    row_kind = "blocks"


TASK = Pretrain
