"""TRL's two trainers for distillation, on rows that are already tokens."""

import os

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import DistillationConfig, DistillationTrainer

_QUIET = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
_SAME = _QUIET | {"gradient_checkpointing": False, "lr_scheduler_type": "constant", "temperature": 1.0}


def on_given_answers(student, teacher, tokenizer, sequences, callback, **settings):
    """GKDTrainer, with the forward KL. It takes the sequences in their order."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    def collate(rows):
        def padded(name, value):
            return pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

        tokens = padded("input_ids", -1)
        return {
            "input_ids": tokens.clamp(min=0),
            "attention_mask": (tokens >= 0).long(),
            "labels": padded("labels", -100),
        }

    rows = [
        {"input_ids": one.tokens, "labels": [t if on else -100 for t, on in zip(one.tokens, one.trained, strict=True)]}
        for one in sequences
    ]
    config = GKDConfig(lmbda=0.0, beta=0.0, train_sampling_strategy="sequential", **_SAME | settings)
    return GKDTrainer(
        student, teacher, config, collate, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[callback]
    )


def on_own_answers(student, teacher, tokenizer, prompts, callback, **settings):
    """DistillationTrainer, with the reverse KL. It takes the prompts, as text, in their order."""
    config = DistillationConfig(beta=1.0, shuffle_dataset=False, **_SAME | settings)
    rows = Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    return DistillationTrainer(student, teacher, config, rows, processing_class=tokenizer, callbacks=[callback])
