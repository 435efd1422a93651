"""One model's result on one benchmark, as it is stored."""

from slurmtune_api.base import Model


class BenchmarkResult(Model):
    metric: str
    """lm-eval's name for it, with its filter if it has one: acc, or exact_match,strict-match."""
    value: float
    """From 0 to 1, and higher is better."""
    by_question: dict[str, float]
    """By task/number, for pairing. Their mean is `value`, so they are scaled if a group weighs its tasks equally."""
