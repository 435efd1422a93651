"""What a model makes of the answer tokens in a batch. Every loss and score comes from here."""

from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.models import LanguageModel, autocast


class Predictions(NamedTuple):
    """For each sequence, a sum over its answer tokens."""

    losses: torch.Tensor
    hits: torch.Tensor


def predict(model: LanguageModel, sequences: list[Sequence]) -> Predictions:
    logits, targets = _answer_logits(model, sequences)
    counts = [sum(sequence.trained) for sequence in sequences]
    per_token = cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets
    return Predictions(*(torch.stack([part.sum() for part in values.split(counts)]) for values in per_token))


def _answer_logits(model: LanguageModel, sequences: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits that predict answer tokens, and those tokens."""
    tokens = pad_sequence([torch.tensor(sequence.tokens) for sequence in sequences], batch_first=True)
    trained = pad_sequence([torch.tensor(sequence.trained) for sequence in sequences], batch_first=True)
    rows, positions = trained[:, 1:].nonzero().unbind(1)

    # The head sees only those positions: logits for the prompt would be the step's largest tensor, and unused.
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][None, rows, positions])
    with hook, autocast(model.device):
        # Padding is on the right, where causal attention never looks, so no mask is needed.
        logits = model(input_ids=tokens[:, :-1].to(model.device), use_cache=False).logits[0]
    return logits.float(), tokens[rows, positions + 1].to(logits.device)
