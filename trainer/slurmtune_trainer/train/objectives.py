"""The tasks. Each is a loss function, with the pieces that a step may be split into."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy
import torch
from torch.nn.functional import logsigmoid

from slurmtune_trainer.data.store import Sequence, Tokens
from slurmtune_trainer.fast.engine import Predict
from slurmtune_trainer.models import sent


@dataclass(frozen=True)
class Piece:
    """Sequences that must be in one micro-batch."""

    chosen: list[Sequence]
    rejected: list[Sequence] = field(default_factory=list)
    reference_margin: float = 0

    @property
    def sequences(self) -> list[Sequence]:
        return self.chosen + self.rejected


class Objective(Protocol):
    def pieces(self, rows: Iterable[int]) -> list[Piece]: ...

    def losses(self, predict: Predict, pieces: list[Piece]) -> torch.Tensor:
        """One for each piece."""

    def divisor(self, pieces: list[Piece]) -> int:
        """What the sum of a step's losses is divided by."""


@dataclass(frozen=True)
class NextToken:
    """sft and pretrain: cross-entropy per trained token."""

    tokens: Tokens

    def pieces(self, rows: Iterable[int]) -> list[Piece]:
        return [Piece([sequence]) for row in rows for sequence in self.tokens.row(row).sequences]

    def losses(self, predict: Predict, pieces: list[Piece]) -> torch.Tensor:
        return predict([piece.chosen[0] for piece in pieces]).losses

    def divisor(self, pieces: list[Piece]) -> int:
        return sum(sum(piece.chosen[0].trained) for piece in pieces)


@dataclass(frozen=True)
class Preference:
    """dpo: the sigmoid loss per pair."""

    tokens: Tokens
    beta: float
    reference_margins: Mapping[int, float]

    def pieces(self, rows: Iterable[int]) -> list[Piece]:
        return [pair_of(self.tokens, row, self.reference_margins[row]) for row in rows]

    def losses(self, predict: Predict, pieces: list[Piece]) -> torch.Tensor:
        own = margins(predict, pieces)
        reference = sent(numpy.array([piece.reference_margin for piece in pieces], numpy.float32), own.device)
        return -logsigmoid(self.beta * (own - reference))

    def divisor(self, pieces: list[Piece]) -> int:
        return len(pieces)


def pair_of(tokens: Tokens, index: int, reference_margin: float = 0) -> Piece:
    row = tokens.row(index)
    return Piece(row.sequences, row.rejected, reference_margin)


def margins(predict: Predict, pieces: list[Piece]) -> torch.Tensor:
    """For each pair, the log-probability of its chosen answer less that of its rejected one."""
    losses = predict([sequence for piece in pieces for sequence in piece.sequences]).losses
    answers = losses.split([len(answer) for piece in pieces for answer in (piece.chosen, piece.rejected)])
    sums = torch.stack([answer.sum() for answer in answers])
    return sums[1::2] - sums[::2]
