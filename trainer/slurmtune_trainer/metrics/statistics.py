"""Means with their 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Z = 1.96


class Estimate(NamedTuple):
    value: float
    interval: list[float] | None
    samples: int


def proportion(verdicts: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays valid at 0% and 100% and for few samples."""
    return _wilson(sum(verdicts) / len(verdicts), len(verdicts))


def per_token(sums: Sequence[float], tokens: Sequence[int], most: float = math.inf) -> Estimate:
    """From each row's sum and token count. The rows are the samples, since tokens of one row are correlated."""
    rows, mean = len(sums), sum(sums) / sum(tokens)
    if rows < 2:
        return Estimate(round(mean, 4), None, rows)
    squares = sum((total - mean * count) ** 2 for total, count in zip(sums, tokens, strict=True))
    margin = t_quantile(rows - 1) * math.sqrt(squares * rows / (rows - 1)) / sum(tokens)
    return _rounded(mean, mean - margin, min(most, mean + margin), rows)


def share_of_tokens(hits: Sequence[float], tokens: Sequence[int]) -> Estimate:
    """Rows that all agree, as at 0% or 100%, have no variance, so the interval is at least the tokens' own."""
    by_rows, by_tokens = per_token(hits, tokens, most=1), _wilson(sum(hits) / sum(tokens), sum(tokens))
    bounds = [*by_rows.interval, *(by_tokens.interval or [])] if by_rows.interval else None
    return by_rows._replace(interval=bounds and [min(bounds), max(bounds)])


def _wilson(share: float, count: int) -> Estimate:
    shrinkage = Z**2 / count
    centre = (share + shrinkage / 2) / (1 + shrinkage)
    margin = math.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4) / (1 + shrinkage)
    return _rounded(share, centre - margin, centre + margin, count)


def t_quantile(degrees: int) -> float:
    """The 97.5th percentile of Student's t, to within 2%."""
    return 12.71 if degrees == 1 else Z + 2.37 / degrees + 4.4 / degrees**2


def _rounded(value: float, low: float, high: float, samples: int) -> Estimate:
    return Estimate(round(value, 4), [round(max(0.0, low), 4), round(high, 4)], samples)
