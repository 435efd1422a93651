"""The loss of supervised fine-tuning: cross-entropy on answer tokens."""

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from slurmtune_trainer.data.store import Sequence
from slurmtune_trainer.models import LanguageModel, autocast


def answer_logits(model: LanguageModel, sequences: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits that predict answer tokens, and those tokens."""
    tokens = pad_sequence([torch.tensor(sequence.tokens) for sequence in sequences], batch_first=True)
    trained = pad_sequence([torch.tensor(sequence.trained) for sequence in sequences], batch_first=True)
    rows, positions = trained[:, 1:].nonzero().to(model.device).unbind(1)
    tokens = tokens.to(model.device)

    # The head sees only those positions: logits for the prompt would be the step's largest tensor, and unused.
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][None, rows, positions])
    with hook, autocast(model.device):
        # Padding is on the right, where causal attention never looks, so no mask is needed.
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0]
    return logits.float(), tokens[rows, positions + 1]


def summed_loss(model: LanguageModel, sequences: list[Sequence]) -> torch.Tensor:
    return cross_entropy(*answer_logits(model, sequences), reduction="sum")
